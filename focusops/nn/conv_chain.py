"""Calls layers in order, with each convolution, BatchNorm and activation as one kernel.

Note [Fusion is decided in each call]
Nothing is cached. Each call checks that the layers compute exactly what torch's classes do, and
passes their current tensors to the kernel. Layers that fail a check are called as usual. So hooks,
replaced children, training mode and edits through `.data` all take effect at once.
"""

from collections.abc import Sequence
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from focusops._ops.onnx import is_exporting_to_onnx
from focusops._ops.spd_conv import run_spd_conv
from focusops._ops.spd_conv_epilogue import BatchNorm, run_conv_with_epilogue
from focusops._tensor_utils import get_autocast_dtype
from focusops._torch_compat import PLAIN_TENSOR_TYPES, has_hooks, overrides_conv_forward
from focusops._types import Activation

KERNEL_ACTIVATIONS: dict[type, Activation] = {nn.SiLU: "silu", nn.ReLU: "relu"}
_TORCH_CLASSES: list[Any] = [
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.SyncBatchNorm,
    nn.Identity,
    *KERNEL_ACTIVATIONS,
]
# As at import time, so that a method that is patched later is detected.
_TORCH_FORWARDS = {cls: cls.forward for cls in _TORCH_CLASSES}
_CONV_FORWARD = _TORCH_FORWARDS[nn.Conv2d]
# Matched by name, as these libraries are optional. The values are (is_frozen, has_activation).
_LIBRARY_NORMS = {
    ("torchvision.ops.misc", "FrozenBatchNorm2d"): (True, False),
    ("timm.layers.norm_act", "BatchNormAct2d"): (False, True),
    ("timm.layers.norm_act", "FrozenBatchNormAct2d"): (True, True),
}


def run_layers(x: Any, *layers: Any) -> Any:
    """Return the result of calling each of `layers` on the output of the one before."""
    pending: Sequence[Any] = layers
    while pending:
        layer, pending = pending[0], pending[1:]
        if is_plain_conv(layer) and (result := _try_kernel(x, layer, pending)) is not None:
            x, pending = result
        else:
            x = layer(x)
    return x


@wraps(_CONV_FORWARD)
def forward_conv(self: nn.Conv2d, input: Tensor) -> Tensor:
    result = _try_kernel(input, self, ()) if _has_torch_conv_methods(self) else None
    return type(self).forward(self, input) if result is None else result[0]


def is_plain_conv(layer: Any) -> bool:
    """Return whether a call of `layer` runs torch's `Conv2d.forward` and nothing else."""
    return (
        _has_torch_conv_methods(layer)
        and ("forward" not in layer.__dict__ or _has_fused_forward(layer))
        and not has_hooks(layer)
    )


def has_kernel_geometry(conv: nn.Conv2d) -> bool:
    """Return whether the kernels support the shape, stride, padding and groups of `conv`."""
    size, stride, padding = conv.kernel_size, conv.stride, conv.padding
    return (
        (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and type(stride) is type(padding) is tuple
        and len(stride) == len(padding) == 2
        and (size[0], stride[0], padding[0]) == (size[1], stride[1], padding[1])
    )


def is_epilogue_layer(layer: object) -> bool:
    """Return whether a kernel can apply a layer of this class to the output of its convolution."""
    cls = type(layer)
    is_library_norm = (cls.__module__, cls.__name__) in _LIBRARY_NORMS
    return is_library_norm or (cls in _TORCH_FORWARDS and cls is not nn.Conv2d)


def match_epilogue(
    x: Tensor, conv: nn.Conv2d, layers: Sequence[Any]
) -> tuple[BatchNorm | None, Activation, Sequence[Any]]:
    """Return the BatchNorm and activation at the start of `layers`, and the remaining layers."""
    batch_norm = None
    # In training, the backward pass would have to recompute the output of the convolution.
    if conv.training or x.ndim != 4:
        return None, None, layers
    while layers and _has_original_forward(layer := layers[0]):
        cls = type(layer)
        if cls in KERNEL_ACTIVATIONS:
            return batch_norm, KERNEL_ACTIVATIONS[cls], layers[1:]
        children: tuple[Any, ...] = ()
        if cls is not nn.Identity:
            is_frozen, has_activation = _LIBRARY_NORMS.get(
                (cls.__module__, cls.__name__), (False, False)
            )
            if batch_norm is not None or (batch_norm := _read_norm(x, layer, is_frozen)) is None:
                break
            if has_activation:
                children = layer.drop, layer.act
        layers = (*children, *layers[1:])
    return batch_norm, None, layers


def _read_norm(x: Tensor, norm: Any, is_frozen: bool) -> BatchNorm | None:
    """Return the tensors of `norm`, or None unless it is a per-channel affine function."""
    mean, variance = norm.running_mean, norm.running_var
    if type(mean) not in PLAIN_TENSOR_TYPES or variance is None:
        return None
    # A frozen BatchNorm ignores training mode, but promotes its output to the dtype of `mean`.
    if mean.dtype is not get_autocast_dtype(x) if is_frozen else norm.training:
        return None
    return BatchNorm(mean, variance, norm.weight, norm.bias, norm.eps)


def _try_kernel(
    x: Any, conv: nn.Conv2d, layers: Sequence[Any]
) -> tuple[Tensor, Sequence[Any]] | None:
    """Return the output of `conv` and of some of `layers`, and the other layers, or None."""
    weight = conv.weight
    if type(x) not in PLAIN_TENSOR_TYPES or type(weight) not in PLAIN_TENSOR_TYPES:
        return None
    # These exporters get torch's own operators, which their runtimes know.
    if x.layout is not torch.strided or torch.jit.is_tracing() or is_exporting_to_onnx():
        return None
    batch_norm, activation, remaining = match_epilogue(x, conv, layers)
    try:
        if has_kernel_geometry(conv):
            output = run_spd_conv(
                x,
                weight,
                conv.bias,
                scale=1,
                stride=conv.stride[0],
                padding=int(conv.padding[0]),
                activation=activation,
                batch_norm=batch_norm,
            )
            return output, remaining
        if batch_norm is not None and conv.padding_mode == "zeros":
            geometry = conv.stride, conv.padding, conv.dilation, conv.groups
            output = run_conv_with_epilogue(x, weight, conv.bias, geometry, activation, batch_norm)
            return output, remaining
    except (TypeError, ValueError):  # fmt: skip
        # torch's layers accept these arguments, such as complex ones, or raise their own error.
        pass
    return None


def _has_torch_conv_methods(layer: Any) -> bool:
    return (
        type(layer) is nn.Conv2d
        and nn.Conv2d.forward is _CONV_FORWARD
        and not overrides_conv_forward(layer)
    )


def _has_original_forward(layer: Any) -> bool:
    """Return whether `layer` is an epilogue layer whose call runs only its library's `forward`."""
    cls = type(layer)
    if cls in _TORCH_FORWARDS:
        is_original = cls is not nn.Conv2d and cls.forward is _TORCH_FORWARDS[cls]
    else:
        is_original = is_epilogue_layer(layer) and cls.forward.__module__ == cls.__module__
    return is_original and "forward" not in layer.__dict__ and not has_hooks(layer)


def _has_fused_forward(conv: nn.Conv2d) -> bool:
    forward: object = conv.forward
    return (
        type(forward) is MethodType
        and forward.__func__ is forward_conv
        and forward.__self__ is conv
    )
