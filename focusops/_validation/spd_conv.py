"""Argument checks of space-to-depth and its convolution."""

from torch import Tensor

from focusops._checks import check_choice, check_int
from focusops._tensor_utils import get_autocast_dtype
from focusops._types import ORDERS


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def check_space_to_depth_arguments(x: Tensor, scale: int, order: str) -> int:
    """Return `scale` as an int."""
    _check_tensor("x", x)
    if x.ndim not in (3, 4):
        raise ValueError(f"x must have shape [N, C, H, W] or [C, H, W], got {list(x.shape)}")
    check_choice("order", order, ORDERS)
    return check_int("scale", scale, 1)


def check_conv_arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: int, padding: int | None
) -> int:
    """Return `padding` as an int."""
    _check_tensor("weight", weight)
    *_, channel_count, height, width = x.shape
    shape, depth = weight.shape, scale * scale * channel_count
    if len(shape) != 4 or shape[1] != depth or shape[2] != shape[3] or 0 in shape:
        raise ValueError(
            f"weight must have shape [K, {depth}, k, k] for {channel_count} input channels at "
            f"scale {scale}, got {list(shape)}"
        )
    if bias is not None:
        _check_tensor("bias", bias)
        if bias.shape != (shape[0],):
            raise ValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"x must hold floats, got {x.dtype}")
    device, dtype = x.device, x.dtype
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device} like x, got {tensor.device}")
        if tensor.dtype != dtype and get_autocast_dtype(tensor) != get_autocast_dtype(x):
            raise TypeError(f"{name} must be {dtype} like x, got {tensor.dtype}")
    kernel_size = shape[2]
    padding = kernel_size // 2 if padding is None else check_int("padding", padding, 0)
    min_size = max(kernel_size - 2 * padding - 1, 0) * scale + 1
    if height < min_size or width < min_size:
        raise ValueError(
            f"x must have a height and width of at least {min_size}, got {list(x.shape)}"
        )
    return padding
