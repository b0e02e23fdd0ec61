"""The op as one strided `conv2d`. See Note [The strided form] in csrc/common.

It serves the backward pass, export, and every dtype and device that has no kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from focusops._ops.spd_conv_epilogue import BatchNorm, run_conv_with_epilogue
from focusops._tensor_utils import get_memory_format, pad_to_multiple


def to_spd_order(weight: Tensor, scale: int, order: str) -> Tensor:
    """Permute the input channels of `weight` from `order` to `"spd"` order."""
    if order == "spd":
        return weight
    return weight.unflatten(1, (-1, scale, scale)).transpose(1, 3).flatten(1, 3)


def depth_to_space(x: Tensor, scale: int, channels_last: bool) -> Tensor:
    """Invert `space_to_depth` in `"spd"` order. For a weight, this gives the strided weight."""
    if scale == 1:
        return x
    batch_size, depth, height, width = x.shape
    channel_count, size = depth // scale**2, (height * scale, width * scale)
    blocks = x.unflatten(1, (scale, scale, channel_count))  # [N, dx, dy, C, H, W]
    if channels_last:
        nhwc = blocks.permute(0, 4, 2, 5, 1, 3).reshape(batch_size, *size, channel_count)
        return nhwc.movedim(3, 1)
    return blocks.permute(0, 3, 4, 2, 5, 1).reshape(batch_size, channel_count, *size)


def run_strided_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: int,
    stride: int,
    padding: int,
    activation: str,
    channels_last: bool,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Implement the `spd_conv2d` op with torch's convolution, which is cuDNN on CUDA."""
    x, weight = pad_to_multiple(x, scale), depth_to_space(weight, scale, channels_last)
    batch_norm = None
    if running_mean is not None:
        batch_norm = BatchNorm(running_mean, running_var, norm_weight, norm_bias, eps)  # type: ignore[arg-type]
    geometry = stride * scale, padding * scale
    output = run_conv_with_epilogue(x, weight, bias, geometry, activation, batch_norm)
    return output.contiguous(memory_format=get_memory_format(channels_last))


def run_strided_conv_backward(
    needs_input_grad: Sequence[bool],
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: int,
    stride: int,
    padding: int,
    channels_last: bool,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the padded `x`, of `weight` and of the bias.

    `grad_output` is the gradient of the output before the activation.
    """
    out_channels, _, kernel_size, _ = weight.shape
    grad_input, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad_output,
        pad_to_multiple(x, scale),
        depth_to_space(weight, scale, channels_last),
        bias_sizes=[out_channels],
        stride=[stride * scale] * 2,
        padding=[padding * scale] * 2,
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        output_mask=needs_input_grad,
    )
    if needs_input_grad[1]:
        blocks = grad_weight.reshape(out_channels, -1, kernel_size, scale, kernel_size, scale)
        grad_weight = blocks.permute(0, 5, 3, 1, 2, 4).reshape(weight.shape)
    grads = grad_input, grad_weight, grad_bias
    return tuple(
        grad if is_needed else None for grad, is_needed in zip(grads, needs_input_grad, strict=True)
    )
