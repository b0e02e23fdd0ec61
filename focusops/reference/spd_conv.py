"""Space-to-depth by slicing, followed by an ordinary convolution."""

import torch
from torch import Tensor
from torch.nn import functional

from focusops._checks import check_choice
from focusops._tensor_utils import apply_activation, pad_to_multiple
from focusops._types import ACTIVATIONS, Activation, Order
from focusops._validation.spd_conv import check_conv_arguments, check_space_to_depth_arguments


def space_to_depth(x: Tensor, scale: int = 2, *, order: Order = "spd") -> Tensor:
    """Compute `focusops.space_to_depth` in plain PyTorch, with the same arguments and result."""
    scale = check_space_to_depth_arguments(x, scale, order)
    x = pad_to_multiple(x, scale)
    if order == "pixel_unshuffle":
        return functional.pixel_unshuffle(x, scale)
    phases = [x[..., dy::scale, dx::scale] for dx in range(scale) for dy in range(scale)]
    return torch.cat(phases, dim=-3)


def spd_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: int = 2,
    padding: int | None = None,
    activation: Activation = None,
    order: Order = "spd",
) -> Tensor:
    """Compute `focusops.spd_conv2d` in plain PyTorch, with the same arguments and result."""
    check_choice("activation", activation, ACTIVATIONS)
    scale = check_space_to_depth_arguments(x, scale, order)
    padding = check_conv_arguments(x, weight, bias, scale, padding)
    output = functional.conv2d(space_to_depth(x, scale, order=order), weight, bias, padding=padding)
    return apply_activation(output, activation)
