"""torch's convolution followed by inference-mode BatchNorm and an activation, in few passes."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from focusops._extension import _C, call_op
from focusops._ops.autograd import can_bypass_autograd
from focusops._tensor_utils import apply_activation

_epilogue_op = torch.ops.focusops.conv_epilogue_.default
_EPILOGUE_DTYPES = torch.float32, torch.float16, torch.bfloat16
_UNIT_SHAPE = torch.Size((1, 1, 1, 1))


class BatchNorm(NamedTuple):
    """The trailing arguments of the convolution ops. Each tensor is `[K]`."""

    running_mean: Tensor
    running_var: Tensor
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 0.0


def run_conv_with_epilogue(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Any, ...],
    activation: str | None,
    batch_norm: BatchNorm | None,
) -> Tensor:
    """Compute `activation(batch_norm(conv2d(x, weight, bias, *geometry)))`."""
    if batch_norm is not None and type(x) is Tensor and not torch.compiler.is_compiling():
        if _can_use_epilogue_kernel(x) and can_bypass_autograd(x, weight, bias, *batch_norm):
            output = functional.conv2d(x, weight, None, *geometry)
            call_op(_epilogue_op, output, bias, activation or "none", *batch_norm)
            return output
        # A pass over the weight replaces one over the output. On a GPU, its launches cost more.
        if x.is_cpu and weight.numel() <= x.numel():
            weight, bias = _fold_batch_norm(weight, bias, batch_norm)
            batch_norm = None
    output = functional.conv2d(x, weight, bias, *geometry)
    if batch_norm is not None:
        mean, variance, norm_weight, norm_bias, eps = batch_norm
        # Unlike `functional.batch_norm`, this accepts the `eps` of 0 that frozen layers may have.
        output = torch.batch_norm(
            output,
            norm_weight,
            norm_bias,
            mean,
            variance,
            training=False,
            momentum=0.0,
            eps=eps,
            cudnn_enabled=False,
        )
    return apply_activation(output, activation, inplace=not output.requires_grad)


def _can_use_epilogue_kernel(x: Tensor) -> bool:
    # It runs on any GPU on which the convolution kernel runs for the smallest shapes.
    return (
        x.is_cuda
        and x.dtype in _EPILOGUE_DTYPES
        and query_kernel_support(x.get_device(), _UNIT_SHAPE, _UNIT_SHAPE, 2, 1, 1, 0)
    )


@lru_cache(maxsize=4096)
def query_kernel_support(
    device_index: int,
    x_shape: torch.Size,
    weight_shape: torch.Size,
    element_size: int,
    scale: int,
    stride: int,
    padding: int,
) -> bool:
    """Ask the extension, which checks the driver, its code for the GPU, and the size limits."""
    if _C.cuda_build is None or torch.version.hip is not None:
        return False
    return _C.supports_implicit_gemm(
        device_index, x_shape, weight_shape, element_size, scale, stride, padding
    )


def _fold_batch_norm(
    weight: Tensor, bias: Tensor | None, batch_norm: BatchNorm
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals both, differentiably."""
    mean, variance, norm_weight, norm_bias, eps = batch_norm
    scale = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt()
    if norm_weight is not None:
        scale = scale * norm_weight
    shift = scale * (-mean if bias is None else bias - mean)
    if norm_bias is not None:
        shift = shift + norm_bias
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype), shift.to(weight.dtype)
