"""A convolution with its bias and activation in one kernel."""

from torch import Tensor, nn

from focusops._checks import check_choice, check_int
from focusops._ops.spd_conv import run_spd_conv
from focusops._types import ACTIVATIONS, Activation


class FusedConv(nn.Module):
    """Space-to-depth, convolution, bias and activation as one kernel, for weights folded ahead.

    The kernels read `weight` and `bias` in each call, so they may be changed, moved or saved in
    any way. A parameter that is passed in keeps its `requires_grad` and its memory format.

    Args:
        weight: `[K, scale * scale * C, k, k]`, with its channels in `"spd"` order.
        bias: `[K]`, or `None`.
        scale: As in `space_to_depth`. With 1, this is an ordinary convolution.
        stride: In pixels of the space-to-depth view.
        padding: In pixels of the space-to-depth view.
        activation: `None`, `"relu"` or `"silu"`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        scale: int = 1,
        stride: int = 1,
        padding: int = 0,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        self.weight = _to_parameter(weight)
        self.bias = None if bias is None else _to_parameter(bias)
        self.scale, self.activation = check_int("scale", scale, 1), activation
        # As on a Conv2d, for code that reads them.
        self.out_channels, self.in_channels = weight.shape[0], weight.shape[1] // scale**2
        self.kernel_size, self.groups = tuple(weight.shape[2:]), 1
        self.stride = (check_int("stride", stride, 1),) * 2
        self.padding = (check_int("padding", padding, 0),) * 2

    def forward(self, x: Tensor) -> Tensor:
        return run_spd_conv(
            x, self.weight, self.bias, self.scale, self.stride[0], self.padding[0], self.activation
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"scale={self.scale}, stride={self.stride}, activation={self.activation}"
        )


def _to_parameter(tensor: Tensor) -> nn.Parameter:
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return nn.Parameter(tensor.detach(), requires_grad=not is_frozen)
