"""Space-to-depth, convolution, BatchNorm and activation as one layer."""

from collections.abc import Iterator
from typing import Self, cast

import torch
from torch import Tensor, nn

from focusops._checks import check_choice, check_int
from focusops._ops.onnx import is_exporting_to_onnx
from focusops._ops.spd_conv import run_spd_conv, space_to_depth
from focusops._torch_compat import BatchNormBase
from focusops._types import ACTIVATIONS, ORDERS, Activation, Order
from focusops._validation.spd_conv import check_space_to_depth_arguments
from focusops.nn.conv_chain import (
    KERNEL_ACTIVATIONS,
    has_kernel_geometry,
    is_plain_conv,
    match_epilogue,
    run_layers,
)
from focusops.nn.copying import copy_module


class SPDConv(nn.Module):
    """Downsample by space-to-depth, which skips no pixel, then convolve, normalize and activate.

    It computes `activation(bn(conv(space_to_depth(x))))`. The space-to-depth tensor is created
    only if `conv` needs it, as for a hook. In eval mode, all the steps are one kernel.

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels, K.
        kernel_size: The side of the kernel, k, in pixels of the space-to-depth view.
        scale: The downsampling factor, as in `space_to_depth`.
        order: The channel order of `conv.weight`, which is `[K, scale * scale * C, k, k]`.
        activation: `None`, `"relu"`, `"silu"` or a module.
        eps: That of `bn`, a `BatchNorm2d`.
        momentum: That of `bn`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        scale: int = 2,
        *,
        order: Order = "spd",
        activation: Activation | nn.Module = "silu",
        eps: float = 1e-3,
        momentum: float | None = 0.03,
    ) -> None:
        super().__init__()
        check_choice("order", order, ORDERS)
        if not isinstance(activation, nn.Module):
            check_choice("activation", activation, ACTIVATIONS)
            class_by_name = {name: cls for cls, name in KERNEL_ACTIVATIONS.items()}
            activation = class_by_name.get(activation, nn.Identity)()
        self.scale, self.order = check_int("scale", scale, 1), order
        kernel_size = check_int("kernel_size", kernel_size, 1)
        self.conv = nn.Conv2d(
            self.scale**2 * check_int("in_channels", in_channels, 1),
            check_int("out_channels", out_channels, 1),
            kernel_size,
            padding=kernel_size // 2,
            bias=False,
        )
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps, momentum)
        self.activation: nn.Module = activation

    def forward(self, x: Tensor) -> Tensor:
        conv, layers, order = self.conv, (self.bn, self.activation), self.order
        scale = check_space_to_depth_arguments(x, self.scale, order)
        if not (is_plain_conv(conv) and has_kernel_geometry(conv)):
            return run_layers(space_to_depth(x, scale, order=order), conv, *layers)
        # The ONNX exporter folds a separate BatchNorm into the weight by itself.
        batch_norm, activation, remaining = (
            (None, None, layers) if is_exporting_to_onnx() else match_epilogue(x, conv, layers)
        )
        stride, padding = conv.stride[0], int(conv.padding[0])
        output = run_spd_conv(
            x, conv.weight, conv.bias, scale, stride, padding, activation, order, batch_norm
        )
        return run_layers(output, *remaining)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, order={self.order!r}"

    @classmethod
    def from_module(cls, layer: nn.Module, scale: int = 2) -> Self:
        """Convert a Focus or SPD-Conv block: `model.stem = SPDConv.from_module(model.stem)`.

        Args:
            layer: A module that applies space-to-depth in either order, one `Conv2d`, and
                optionally a BatchNorm and an activation module. It is not modified.
            scale: The factor of its space-to-depth.

        Returns:
            A layer with copies of those modules and the channel order of `layer`.

        Raises:
            ValueError: If `layer` computes anything else. Both layers are run to check this.
        """
        scale = check_int("scale", scale, 1)
        layer = copy_module(layer)
        steps = list(_list_steps(layer))
        convs = [step for step in steps if isinstance(step, nn.Conv2d)]
        if len(convs) != 1 or not has_kernel_geometry(convs[0]) or convs[0].stride != (1, 1):
            raise ValueError(
                f"layer must contain one square Conv2d with stride, dilation and groups of 1 and "
                f"zero padding, got {convs}"
            )
        conv = convs[0]
        in_channels, remainder = divmod(conv.in_channels, scale**2)
        if remainder:
            raise ValueError(
                f"the Conv2d of layer must have a multiple of {scale**2} input channels at scale "
                f"{scale}, got {conv.in_channels}"
            )
        later_steps = steps[steps.index(conv) + 1 :]
        norms = [step for step in later_steps if isinstance(step, BatchNormBase)]
        activations = [step for step in later_steps if step not in norms]

        result = cls(in_channels, conv.out_channels, scale=scale, activation=None)
        result.train(layer.training)
        result.conv, result.bn = conv, norms[0] if norms else result.activation
        if activations:
            result.activation = (
                activations[0] if len(activations) == 1 else nn.Sequential(*activations)
            )
        if (order := _find_order(layer, result)) is None:
            raise ValueError(
                f"layer must be space-to-depth by {scale}, a Conv2d, and at most a BatchNorm and "
                f"an activation module, but its output differs from that: {layer}"
            )
        result.order = order
        return result


def _list_steps(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the leaf modules. A Conv2d or BatchNorm counts as one even if it has children."""
    children = list(module.children())
    if isinstance(module, nn.Conv2d | BatchNormBase) or not children:
        yield module
    else:
        for child in children:
            yield from _list_steps(child)


@torch.no_grad()
def _find_order(layer: nn.Module, candidate: SPDConv) -> Order | None:
    """Return the order with which `candidate` equals `layer`, whose submodules it shares.

    The comparison uses random weights. The real ones can hide a difference that later training
    exposes: a zero BatchNorm weight makes every order give the same output.
    """
    pair = copy_module(nn.ModuleList([layer, candidate])).to("cpu", torch.float64).eval()
    original, converted = pair[0], cast(SPDConv, pair[1])
    generator = torch.Generator().manual_seed(0)
    for module in (converted.conv, converted.bn):
        for parameter in module.parameters():
            parameter.uniform_(-1, 1, generator=generator)
        # These include variances, which must be positive, and pruning masks.
        for buffer in filter(Tensor.is_floating_point, module.buffers()):
            buffer.uniform_(0.5, 1, generator=generator)
    scale, conv = candidate.scale, candidate.conv
    size = scale * (conv.kernel_size[0] + 6)
    shape = 2, conv.in_channels // scale**2, size, size
    x = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    try:
        expected = original(x.clone())
    except RuntimeError as error:
        raise ValueError(f"layer must accept an input of shape {list(shape)}: {error}") from error
    for order in ORDERS:
        converted.order = order
        actual = converted(x)
        if actual.shape == expected.shape and torch.allclose(actual, expected):
            return order
    return None
