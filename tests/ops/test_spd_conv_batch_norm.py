"""The BatchNorm arguments of the convolution ops, which fused layers use."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.boxes import make_strided
from support.convolution import (
    LAYOUTS,
    assert_close_to_reference,
    conv_cases,
    make_channels_last,
    make_conv_inputs,
    run_float64_reference,
)

from focusops import cuda_convolution
from focusops._ops.spd_conv import run_spd_conv
from focusops._ops.spd_conv_epilogue import BatchNorm
from focusops._tensor_utils import apply_activation

CUDA_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def make_batch_norm(channel_count, dtype=torch.float32, device="cpu", is_affine=True):
    tensors = (torch.rand(4, channel_count) + 0.5).to(device, dtype).unbind()
    return BatchNorm(*tensors[: 4 if is_affine else 2], eps=0.1)


def apply_float64_epilogue(output, batch_norm, activation):
    tensors = (None if tensor is None else tensor.cpu().double() for tensor in batch_norm[:4])
    normalized = torch.nn.functional.batch_norm(output.cpu().double(), *tensors, eps=batch_norm.eps)
    return apply_activation(normalized, activation)


@settings(max_examples=25)
@given(conv_cases(), st.sampled_from(LAYOUTS), st.booleans())
def test_op_matches_separate_batch_norm(backend, case, weight_layout, is_affine):
    layout, x, weight, bias, options = case
    scale, padding, activation = options.values()
    batch_norm = make_batch_norm(len(weight), device=backend, is_affine=is_affine)
    batch_norm = batch_norm._replace(running_var=make_strided(batch_norm.running_var))
    output = run_float64_reference(x, weight, bias, scale=scale, padding=padding)
    x, weight = layout(x.to(backend)), weight_layout(weight.to(backend))
    bias = None if bias is None else bias.to(backend)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = run_spd_conv(x, weight, bias, scale, 1, padding, activation, "spd", batch_norm)
    assert_close_to_reference(actual, apply_float64_epilogue(output, batch_norm, activation))


def test_large_channels_last_weight_gives_identical_output():
    x, weight, bias = make_conv_inputs(1, 150, 70, 8, 8, kernel_size=3, scale=2)
    outputs = (
        run_spd_conv(x, w, bias, 2, 1, 1, None) for w in (weight, make_channels_last(weight))
    )
    assert torch.equal(*outputs)


@pytest.mark.parametrize("dtype", CUDA_TOLERANCES)
@pytest.mark.parametrize("norm_dtype", [None, torch.float32, torch.float64])
@pytest.mark.parametrize(("filter_count", "kernel_size"), [(7, 3), (72, 1)])
def test_implicit_gemm_applies_batch_norm(
    cuda_kernels, dtype, norm_dtype, filter_count, kernel_size
):
    if cuda_kernels == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernel needs compute capability 8")
    inputs = [t.to(dtype) for t in make_conv_inputs(1, 8, filter_count, 6, 7, kernel_size, 1)]
    batch_norm = make_batch_norm(filter_count, norm_dtype or dtype, cuda_kernels)
    actual = torch.ops.focusops.implicit_gemm(
        *(tensor.to(cuda_kernels) for tensor in inputs), 1, 1, 1, "silu", True, *batch_norm
    )
    output = run_float64_reference(*inputs, scale=1, padding=1)
    expected = apply_float64_epilogue(output, batch_norm, "silu")
    assert_close_to_reference(actual, expected, CUDA_TOLERANCES[dtype])


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, make_channels_last])
@pytest.mark.parametrize(
    ("shape", "dtype", "activation"),
    [
        ((2, 8, 3, 5), torch.float16, "silu"),
        ((2, 16, 4, 4), torch.bfloat16, "relu"),
        ((3, 5, 3, 3), torch.float16, "none"),
        ((2, 12, 1, 1), torch.float32, "silu"),
        ((3, 1, 7, 4), torch.float32, "relu"),
        # More vectors than threads, so that a thread processes several rows.
        ((3, 3, 171, 171), torch.float32, "relu"),
    ],
)
def test_epilogue_kernel_matches_separate_ops(cuda_kernels, layout, shape, dtype, activation):
    x, bias = torch.randn(shape).to(dtype), torch.randn(shape[1]).to(dtype)
    batch_norm = make_batch_norm(shape[1], dtype, cuda_kernels, is_affine=activation != "none")
    expected = apply_float64_epilogue(x.double() + bias[:, None, None], batch_norm, activation)
    x, tolerance = layout(x.to(cuda_kernels)), 1e-5 if dtype is torch.float32 else None
    torch.ops.focusops.conv_epilogue_(x, bias.to(cuda_kernels).float(), activation, *batch_norm)
    assert_close_to_reference(x, expected, tolerance or CUDA_TOLERANCES[dtype])


def test_epilogue_kernel_rejects_strided_input(cuda_kernels):
    x = torch.zeros(1, 2, 3, 8, device=cuda_kernels)[..., ::2]
    with pytest.raises(
        (ValueError, RuntimeError), match=r"x must be 4D .* strides \[48, 24, 8, 2\]"
    ):
        torch.ops.focusops.conv_epilogue_(x, None, "relu")


@pytest.mark.parametrize(
    ("batch_norm", "message"),
    [
        (BatchNorm(torch.ones(4), torch.ones(3)), r"running_var must be \[4\], got \[3\]"),
        (BatchNorm(None, torch.ones(4)), "got None for running_mean"),
    ],
)
def test_op_rejects_invalid_batch_norm(batch_norm, message):
    with pytest.raises(ValueError, match=message):
        run_spd_conv(*make_conv_inputs(1, 2, 4, 5, 5, 3, 1), 1, 1, 1, None, "spd", batch_norm)


@pytest.mark.unsanitized
@pytest.mark.parametrize("has_batch_norm", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_op_passes_opcheck(device, channels_last, has_batch_norm):
    tensors = [t.to(device).requires_grad_() for t in make_conv_inputs(2, 3, 4, 7, 8, 3, 2)]
    batch_norm = make_batch_norm(4, device=device)
    batch_norm = batch_norm._replace(norm_weight=batch_norm.norm_weight.clone().requires_grad_())
    arguments = *tensors, 2, 1, 1, "silu", channels_last, *(batch_norm if has_batch_norm else ())
    with cuda_convolution("cudnn"):
        torch.library.opcheck(torch.ops.focusops.spd_conv2d.default, arguments)
