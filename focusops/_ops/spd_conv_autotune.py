"""Selects the CUDA kernel or cuDNN, by timing both once for each shape."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from focusops._checks import check_choice
from focusops._extension import call_op
from focusops._ops.spd_conv_epilogue import query_kernel_support
from focusops._ops.spd_conv_strided import run_strided_conv
from focusops._torch_compat import get_thread_state, set_thread_state

CHOICES = ("auto", "kernel", "cudnn")
CHOICE_KEY = "focusops.cuda_convolution"
TIMED_RUN_COUNT = 5

_default_choice = os.environ.get("FOCUSOPS_CUDA_CONVOLUTION", "auto")
check_choice("FOCUSOPS_CUDA_CONVOLUTION", _default_choice, CHOICES)
_autotune_cache: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

run_implicit_gemm = partial(call_op, torch.ops.focusops.implicit_gemm.default)


@contextmanager
def cuda_convolution(choice: Literal["auto", "kernel", "cudnn"]) -> Iterator[None]:
    """Select the implementation of CUDA convolutions within a `with` block.

    It applies to the current thread, and to a backward pass that starts within the block. Inputs
    that the kernel does not support use cuDNN: it needs compute capability 8, and float16,
    bfloat16, or float32 with TF32 allowed. `FOCUSOPS_CUDA_CONVOLUTION` sets the default choice.

    Args:
        choice: `"kernel"` for focusops' kernel, `"cudnn"`, or `"auto"` for the faster of the two.

    Returns:
        A context manager.
    """
    check_choice("choice", choice, CHOICES)
    previous_choice = get_thread_state(CHOICE_KEY)
    set_thread_state(CHOICE_KEY, choice)
    try:
        yield
    finally:
        set_thread_state(CHOICE_KEY, previous_choice)


def run_cuda_conv(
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
    """Implement the `spd_conv2d` op on CUDA."""
    options = scale, stride, padding, activation, channels_last
    arguments = x, weight, bias, *options, running_mean, running_var, norm_weight, norm_bias, eps
    choice = get_thread_state(CHOICE_KEY) or _default_choice
    if choice == "cudnn" or not _is_kernel_supported(x, weight, scale, stride, padding):
        return run_strided_conv(*arguments)
    if choice == "kernel":
        return run_implicit_gemm(*arguments)
    # A timed choice may differ between processes.
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return run_strided_conv(*arguments)
    layouts = x.shape, x.stride(), weight.shape, weight.stride(), bias is None, running_mean is None
    key = x.get_device(), x.dtype, layouts, options
    run_conv = _autotune_cache.get(key) or _autotune(key, *arguments)
    return run_conv(*arguments)


def _is_kernel_supported(x: Tensor, weight: Tensor, scale: int, stride: int, padding: int) -> bool:
    """Return whether the kernel can run this convolution, at a precision that torch allows."""
    dtype = x.dtype
    if dtype is torch.float32:
        is_dtype_supported = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    else:
        is_dtype_supported = dtype is torch.float16 or dtype is torch.bfloat16
    return is_dtype_supported and query_kernel_support(
        x.get_device(), x.shape, weight.shape, dtype.itemsize, scale, stride, padding
    )


def _autotune(key: tuple[Any, ...], x: Tensor, *arguments: Any) -> Callable[..., Tensor]:
    """Return the faster implementation for the op's arguments, and cache it under `key`."""
    # Timing synchronizes with the host, which graph capture forbids.
    if torch.cuda.is_current_stream_capturing():
        warnings.warn(
            f"spd_conv2d uses cuDNN in this CUDA graph, because it has not been autotuned for x of "
            f"shape {list(x.shape)}, strides {list(x.stride())} and dtype {x.dtype}. Run the call "
            "once before the capture, or select an implementation with focusops.cuda_convolution.",
            stacklevel=2,
        )
        return run_strided_conv
    implementations: list[Callable[..., Tensor]] = [run_strided_conv, run_implicit_gemm]
    fastest = min(
        implementations,
        key=lambda run: _measure_milliseconds(partial(run, x, *arguments), x.device),
    )
    return _autotune_cache.setdefault(key, fastest)


def _measure_milliseconds(run: Callable[[], Tensor], device: torch.device) -> float:
    """Return the shortest device time of `run`, after two warm-up calls."""
    stream = torch.cuda.current_stream(device)
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_RUN_COUNT + 1)]
    for event in events:
        run()
        event.record(stream)
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))
