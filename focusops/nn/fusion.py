"""Prepares a model for inference."""

import torch
from torch import nn

from focusops.nn.copying import copy_module
from focusops.nn.folded_state_dict import unfold_state_dict
from focusops.nn.method_overrides import override_methods


def fuse[Model: nn.Module](model: Model) -> Model:
    """Return a copy of a model that runs each convolution, BatchNorm and activation as one kernel.

    No submodule is replaced and no tensor is changed, so the copy gives the results of `model`,
    within rounding, however it is called or modified later. The kernels read the current weights
    in each call. A layer with hooks, or a BatchNorm in training mode, runs separately.

    Args:
        model: Any module. It is not modified.

    Returns:
        A deep copy in eval mode, with the same classes and state dict. Channels-last input is
        fastest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    result = copy_module(model)
    result.eval()
    if isinstance(result, torch.jit.ScriptModule):
        return result
    for module in result.modules():
        override_methods(module, is_root=module is result)
    result.register_load_state_dict_pre_hook(unfold_state_dict)
    return result
