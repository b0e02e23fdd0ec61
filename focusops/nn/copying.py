"""Deep copies of modules that `copy.deepcopy` alone rejects."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _DetachNonLeafTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy of `module`, with any tensor that has an autograd history detached.

    Pruning and `weight_norm` leave such a tensor in `weight`, and recompute it in each call.
    """
    with _DetachNonLeafTensors():
        return copy.deepcopy(module)
