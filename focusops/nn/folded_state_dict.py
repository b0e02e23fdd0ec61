"""Loads state dicts in which BatchNorm is folded into the weights, as focusops 0.1.0 saved them.

Such a dict has a bias for the convolution and no keys for its BatchNorm2d. The weights load as
they are, and the BatchNorm2d is set to add only that bias.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from focusops._torch_compat import get_saved_module_version
from focusops.nn.copying import copy_module
from focusops.nn.spd_conv import SPDConv

StateDict = dict[str, Tensor]


def unfold_state_dict(model: nn.Module, state_dict: StateDict, prefix: str, *_: Any) -> None:
    """Convert a folded `state_dict` to the keys of `model`. This is a load_state_dict pre-hook.

    A dict that lacks keys even after conversion is a partial one, and is left as it is. Pickled
    fused models refer to this function by name.
    """
    modules = dict(model.named_modules(prefix=prefix[:-1], remove_duplicate=False))
    converted = dict(state_dict)
    norm_paths = {path for path in modules if _is_folded_norm(modules[path], path, state_dict)}
    pairs = {}
    for path, module in modules.items():
        if type(module) is SPDConv and _rename_spd_conv_keys(module, path, converted):
            pairs[_join(path, "bn")] = _join(path, "conv")
    if norm_paths - pairs.keys():
        for norm_path, conv_path in _trace_conv_consumers(model, prefix[:-1]):
            pairs.setdefault(norm_path, conv_path)
    if not pairs:
        return
    for norm_path, conv_path in pairs.items():
        if norm_path in norm_paths and (bias := converted.get(f"{conv_path}.bias")) is not None:
            if modules[conv_path].bias is None:
                del converted[f"{conv_path}.bias"]
            else:
                bias = torch.zeros_like(bias)
            converted |= _make_shift_state(modules[norm_path], norm_path, bias)
    if converted.keys() >= model.state_dict(prefix=prefix).keys():
        state_dict.clear()
        state_dict.update(converted)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_folded_norm(module: nn.Module, path: str, state_dict: StateDict) -> bool:
    if type(module) is not nn.BatchNorm2d or module.running_mean is None:
        return False
    # A BatchNorm2d saves version 2. The Identity that replaced a folded one saved version 1.
    if get_saved_module_version(state_dict, path) == 2:
        return False
    return state_dict.keys().isdisjoint(module.state_dict(prefix=_join(path, "")))


def _rename_spd_conv_keys(layer: SPDConv, path: str, state_dict: StateDict) -> bool:
    """Convert the keys of a `FusedConv`, or of `Sequential(FusedConv, activation)`, if present."""
    prefix = _join(path, "")
    conv_prefix = prefix if f"{prefix}weight" in state_dict else f"{prefix}0."
    if (weight := state_dict.pop(f"{conv_prefix}weight", None)) is None:
        return False
    if layer.order == "pixel_unshuffle":
        weight = weight.unflatten(1, (layer.scale, layer.scale, -1)).transpose(1, 3).flatten(1, 3)
    state_dict[f"{prefix}conv.weight"] = weight
    renames = {f"{conv_prefix}bias": f"{prefix}conv.bias"} | {
        f"{prefix}1.{key}": f"{prefix}activation.{key}" for key in layer.activation.state_dict()
    }
    for old_key, new_key in renames.items():
        if old_key in state_dict:
            state_dict[new_key] = state_dict.pop(old_key)
    return True


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _trace_conv_consumers(model: nn.Module, root_path: str) -> Iterator[tuple[str, str]]:
    """Yield the paths of a module and of the Conv2d whose output only it reads, outermost first.

    The folded pairs were chosen by such a trace, so they include pairs that are not call chains.
    """
    # Tracing runs `forward`, which may set attributes.
    for path, module in copy_module(model).named_modules(prefix=root_path, remove_duplicate=False):
        if next(module.children(), None) is None:
            continue
        try:
            graph = _ChildTracer().trace(module)
        except Exception:  # An untraceable forward may raise anything, and had nothing folded.
            continue
        for node in graph.find_nodes(op="call_module"):
            if type(module.get_submodule(node.target)) is nn.Conv2d and len(node.users) == 1:
                (consumer,) = node.users
                if consumer.op == "call_module":
                    yield _join(path, consumer.target), _join(path, node.target)


def _make_shift_state(norm: Any, path: str, shift: Tensor) -> StateDict:
    """Return the state with which the BatchNorm2d `norm` computes `x + shift` in eval mode."""
    values = {"weight": 1, "running_var": 1 - norm.eps}
    state = {
        key: torch.full_like(tensor, values.get(key, 0), device=shift.device)
        for key, tensor in norm.state_dict().items()
    }
    state["running_mean"] = -shift
    return {_join(path, key): tensor for key, tensor in state.items()}
