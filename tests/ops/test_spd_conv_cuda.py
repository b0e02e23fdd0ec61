"""The CUDA convolution kernel, and the choice between it and cuDNN."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.convolution import (
    LAYOUTS,
    assert_close_to_reference,
    conv_cases,
    make_channels_last,
    make_conv_inputs,
    run_float64_reference,
)

import focusops
from focusops._ops import spd_conv_autotune


@settings(max_examples=60)
@given(
    case=conv_cases(max_size=15, max_channels=12) | conv_cases(max_size=15),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    stride=st.integers(1, 2),
    channels_last=st.booleans(),
    weight_layout=st.sampled_from(LAYOUTS),
)
def test_cuda_kernel_matches_reference(
    cuda_kernels, case, dtype, stride, channels_last, weight_layout
):
    assert_cuda_kernel_matches_reference(
        cuda_kernels, case, dtype, stride, channels_last, weight_layout
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("in_channels", "kernel_size"), [(8, 3), (104, 1)])
@pytest.mark.parametrize(
    ("out_channels", "row_count"), [(125, 24), (190, 12)], ids=["wide", "tall"]
)
def test_cuda_kernel_matches_reference_with_large_tiles(
    cuda_kernels, dtype, in_channels, kernel_size, out_channels, row_count
):
    """The kernel selects large tiles when they give each SM one nearly full block."""
    on_gpu = cuda_kernels == "cuda"
    sm_count = torch.cuda.get_device_properties().multi_processor_count if on_gpu else 3
    tensors = make_conv_inputs(
        sm_count, in_channels, out_channels, 2 * row_count, 17, kernel_size, 2
    )
    options = {"scale": 2, "padding": None, "activation": "silu"}
    case = make_channels_last, *tensors, options
    assert_cuda_kernel_matches_reference(
        cuda_kernels, case, dtype, 1, kernel_size == 3, make_channels_last
    )


def assert_cuda_kernel_matches_reference(device, case, dtype, stride, channels_last, weight_layout):
    layout, x, weight, bias, options = case
    x, weight, bias = (None if t is None else t.to(device, dtype) for t in (x, weight, bias))
    padding = weight.shape[2] // 2 if options["padding"] is None else options["padding"]
    activation = options["activation"] or "none"
    op_options = options["scale"], stride, padding, activation, channels_last
    actual = spd_conv_autotune.run_implicit_gemm(
        layout(x), weight_layout(weight), bias, *op_options
    )
    expected = run_float64_reference(x, weight, bias, **options)[..., ::stride, ::stride].cpu()
    # The output is rounded once. In float32, TF32 instead rounds both inputs to 11 bits.
    assert_close_to_reference(actual, expected, max(torch.finfo(dtype).eps, 2**-10))


@pytest.fixture
def timed_runs(monkeypatch):
    """Replaces each implementation by a function that returns its name. The kernel is faster."""
    names = []

    def measure_milliseconds(run, device):
        names.append(run())
        return {"kernel": 1, "cudnn": 2}[run()]

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(spd_conv_autotune, "_autotune_cache", {})
    monkeypatch.setattr(spd_conv_autotune, "query_kernel_support", lambda *_: True)
    monkeypatch.setattr(spd_conv_autotune, "_measure_milliseconds", measure_milliseconds)
    monkeypatch.setattr(spd_conv_autotune, "run_implicit_gemm", lambda *_: "kernel")
    monkeypatch.setattr(spd_conv_autotune, "run_strided_conv", lambda *_: "cudnn")
    return names


def get_selected_name(batch_size=1, dtype=torch.float16):
    inputs = (tensor.to(dtype) for tensor in make_conv_inputs(batch_size, 1, 1, 2, 2, 1, 2))
    return spd_conv_autotune.run_cuda_conv(*inputs, 2, 1, 0, "none", False)


def test_autotune_times_once_and_can_be_overridden(timed_runs, monkeypatch):
    assert [get_selected_name(), get_selected_name()] == ["kernel", "kernel"]
    assert sorted(timed_runs) == ["cudnn", "kernel"]
    with focusops.cuda_convolution("cudnn"):
        with focusops.cuda_convolution("auto"):
            assert get_selected_name() == "kernel"
        assert get_selected_name() == "cudnn"
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert get_selected_name() == "cudnn"
    with focusops.cuda_convolution("kernel"):
        assert get_selected_name() == "kernel"


def test_graph_capture_uses_autotuned_choice_or_warns(timed_runs, monkeypatch):
    get_selected_name()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert get_selected_name() == "kernel"
        with pytest.warns(UserWarning, match=r"not been autotuned for x of shape \[3, 1, 2, 2\]"):
            assert get_selected_name(batch_size=3) == "cudnn"
    assert len(timed_runs) == 2
    assert get_selected_name(batch_size=3) == "kernel"


@pytest.mark.parametrize("choice", ["auto", "kernel"])
def test_unsupported_input_uses_cudnn(timed_runs, monkeypatch, choice):
    with focusops.cuda_convolution(choice), torch.backends.cudnn.flags(allow_tf32=False):
        assert get_selected_name(dtype=torch.float32) == "cudnn"
        assert get_selected_name(dtype=torch.float64) == "cudnn"
        monkeypatch.setattr(spd_conv_autotune, "query_kernel_support", lambda *_: False)
        assert get_selected_name() == "cudnn"
    assert timed_runs == []


@pytest.mark.gpu
def test_cuda_convolution_applies_to_backward(timed_runs):
    names, x = [], torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda _: names.append(get_selected_name()))
    with focusops.cuda_convolution("cudnn"):
        (x * 2).backward()
    (x * 2).backward()
    assert names == ["cudnn", "kernel"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*autotuned")
def test_captured_graph_matches_autotuned_eager_call():
    x, weight, bias = (tensor.cuda().half() for tensor in make_conv_inputs(2, 16, 32, 32, 32, 3, 2))
    x, graph = make_channels_last(x), torch.cuda.CUDAGraph()
    expected = focusops.spd_conv2d(x, weight, bias, activation="silu")
    with torch.cuda.graph(graph):
        actual = focusops.spd_conv2d(x, weight, bias, activation="silu")
    graph.replay()
    assert torch.equal(actual, expected)
