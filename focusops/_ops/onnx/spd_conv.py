"""The space-to-depth convolution as one ONNX `Conv`."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from focusops._ops.spd_conv_strided import depth_to_space, to_spd_order
from focusops._tensor_utils import apply_activation
from focusops._torch_compat import find_source_parameter, suspend_tracing


def trace_spd_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: int,
    stride: int,
    padding: int,
    activation: str | None,
    order: str,
) -> Tensor:
    """Compute the strided form with no branch on the size of `x`, which may be dynamic."""
    strided_weight = _constant_fold(
        lambda w: depth_to_space(to_spd_order(w, scale, order), scale, channels_last=False), weight
    )
    # The convolution reads this padding only where `scale` does not divide the size.
    padded = functional.pad(x, (0, scale - 1, 0, scale - 1)) if scale > 1 else x
    output = functional.conv2d(padded, strided_weight, bias, stride * scale, padding * scale)
    return apply_activation(output, activation)


def _constant_fold(transform: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    """Return `transform(weight)`, as a constant of the graph if `weight` is a parameter.

    The exporter folds only small constants, and traces with fake tensors, which hold no values.
    """
    parameter = find_source_parameter(weight)
    if parameter is None:
        return transform(weight)
    with suspend_tracing():
        return transform(parameter.detach())
