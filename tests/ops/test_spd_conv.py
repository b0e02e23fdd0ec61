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
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import focusops
from focusops import reference, space_to_depth, spd_conv2d
from focusops._ops.spd_conv import run_spd_conv


@pytest.fixture(params=focusops.instruction_sets())
def instruction_set(request):
    focusops.select_instruction_set(request.param)


@given(
    case=conv_cases(),
    order=st.sampled_from(["spd", "pixel_unshuffle"]),
    thread_count=st.integers(1, 3),
)
def test_cpu_kernels_match_float64(instruction_set, case, order, thread_count):
    layout, x, weight, bias, options = case
    torch.set_num_threads(thread_count)
    actual = spd_conv2d(layout(x), weight, bias, order=order, **options)
    assert_close_to_reference(
        actual, run_float64_reference(x, weight, bias, order=order, **options)
    )


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 3, 32, 150, 200, 3, 2),
        (2, 48, 96, 45, 80, 3, 2),
        (1, 256, 130, 40, 40, 3, 2),
        (2, 200, 330, 40, 44, 3, 1),
        (1, 512, 200, 40, 40, 1, 2),
    ],
)
def test_large_layers_are_independent_of_thread_count(instruction_set, sizes, layout):
    x, weight, bias = make_conv_inputs(*sizes)
    x, options = layout(x.relu() + 1), {"scale": sizes[-1], "activation": "silu"}
    torch.set_num_threads(1)
    single_threaded = spd_conv2d(x, weight, bias, **options)
    torch.set_num_threads(3)
    assert torch.equal(spd_conv2d(x, weight, bias, **options), single_threaded)
    assert_close_to_reference(single_threaded, run_float64_reference(x, weight, bias, **options))
    assert single_threaded.is_contiguous() == x.is_contiguous()


@given(case=conv_cases(), stride=st.integers(2, 4))
def test_stride_subsamples_output(instruction_set, case, stride):
    layout, x, weight, bias, options = case
    expected = run_float64_reference(x, weight, bias, **options)[..., ::stride, ::stride]
    assert_close_to_reference(
        run_spd_conv(layout(x), weight, bias, stride=stride, **options), expected
    )


@settings(max_examples=40)
@given(
    case=conv_cases(max_size=16, max_channels=20), order=st.sampled_from(["spd", "pixel_unshuffle"])
)
def test_gradients_match_reference(case, order):
    layout, x, weight, bias, options = case
    inputs = [t.requires_grad_() for t in (x, weight, bias) if t is not None]
    actual = spd_conv2d(layout(x), weight, bias, order=order, **options)
    expected = run_float64_reference(x, weight, bias, order=order, **options)
    grad_output = torch.randn_like(actual) * (expected.abs() > 1e-4)  # ReLU has no gradient at 0.
    grads = (torch.autograd.grad((y * grad_output).sum(), inputs) for y in (actual, expected))
    for actual_grad, expected_grad in zip(*grads, strict=True):
        assert_close_to_reference(actual_grad, expected_grad)


def make_numpy_image_view(x):
    """Return the first image as `image.transpose(2, 0, 1)[None]` of an HWC NumPy array."""
    image = x[0].permute(1, 2, 0).contiguous().cpu().numpy()
    return torch.from_numpy(image.transpose(2, 0, 1)[None]).to(x.device)


def make_transposed(x):
    return make_channels_last(x.mT).mT


def make_unbatched(x):
    return make_channels_last(x)[0]


@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 5])] * 5, st.sampled_from([1, 3])),
    scale=st.integers(1, 2),
    layout=st.sampled_from([*LAYOUTS, make_numpy_image_view, make_transposed, make_unbatched]),
    weight_layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_output_strides_match_conv2d(device, sizes, scale, layout, weight_layout, dtype):
    x, weight, _ = (tensor.to(device, dtype) for tensor in make_conv_inputs(*sizes, scale))
    x, weight = layout(x), weight_layout(weight)
    actual = spd_conv2d(x, weight, scale=scale)
    if scale == 1:
        expected = functional.conv2d(x, weight, padding=sizes[-1] // 2)
        assert actual.stride() == expected.stride()
    else:
        # The same convolution before space-to-depth reads `x` with a larger window and stride.
        window = weight_layout(x.new_ones(sizes[2], sizes[1], *[2 * sizes[-1]] * 2))
        expected = functional.conv2d(x, window, stride=2, padding=sizes[-1] + 1)
        if 1 not in (*actual.shape[-3:], *weight.shape, *window.shape):
            assert actual.is_contiguous() == expected.is_contiguous()


def test_numpy_image_gives_viewable_output():
    x, weight, _ = make_conv_inputs(1, 3, 4, 8, 8, 3, 2)
    assert spd_conv2d(make_numpy_image_view(x), weight).view(1, -1).shape == (1, 64)


@pytest.mark.parametrize(("kernel_size", "scale"), [(3, 2), (1, 2), (3, 1), (5, 3)])
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_flop_count_matches_reference(device, kernel_size, scale, mode):
    def count_flops(library):
        inputs = make_conv_inputs(2, 3, 4, 11, 12, kernel_size, scale)
        inputs = [tensor.to(device).requires_grad_(mode == "training") for tensor in inputs]
        with FlopCounterMode(display=False) as counter:
            output = library.spd_conv2d(*inputs, scale=scale)
            if mode == "training":
                output.sum().backward()
        return counter.get_total_flops()

    assert count_flops(focusops) == count_flops(reference) > 0


@pytest.mark.parametrize("order", ["spd", "pixel_unshuffle"])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_space_to_depth_matches_reference(order, layout):
    x = layout(torch.randn(2, 3, 5, 7))
    actual = space_to_depth(x, order=order)
    assert torch.equal(actual, reference.space_to_depth(x, order=order))
    assert actual.shape == (2, 12, 3, 4)
    assert actual.stride() == layout(actual).stride()
    assert actual.is_contiguous() == x.is_contiguous()
    assert actual[1, 3 * 2 + 1 if order == "spd" else 4 + 1, 0, 0] == x[1, 1, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_spd_conv2d_supports_other_dtypes_unbatched_and_empty_inputs(dtype):
    x, weight, bias = make_conv_inputs(2, 3, 4, 5, 5, 3, 2)
    actual = spd_conv2d(*(t.to(dtype) for t in (x, weight, bias)))
    assert actual.dtype == dtype
    assert_close_to_reference(
        actual, run_float64_reference(x, weight, bias), 4 * torch.finfo(dtype).eps
    )
    assert torch.equal(spd_conv2d(x[0], weight), spd_conv2d(x, weight)[0])
    assert spd_conv2d(x[:0], weight).shape == (0, 4, 3, 3)
    with torch.autocast("cpu"):
        assert spd_conv2d(x.bfloat16(), weight, bias).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_native_support", [False, True])
def test_half_precision_uses_float32_kernel_without_cpu_support(
    monkeypatch, dtype, has_native_support
):
    capabilities = {"amx_bf16": has_native_support, "amx_fp16": has_native_support}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    x, weight, bias = (t.to(dtype) for t in make_conv_inputs(2, 8, 16, 20, 20, 3, 2))
    actual = spd_conv2d(x, weight, bias, activation="silu")
    float32_result = spd_conv2d(x.float(), weight.float(), bias.float(), activation="silu").to(
        dtype
    )
    assert actual.dtype == dtype
    assert torch.equal(actual, float32_result) != has_native_support
    assert_close_to_reference(
        actual,
        run_float64_reference(x, weight, bias, activation="silu"),
        4 * torch.finfo(dtype).eps,
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": torch.ones(3, 3)}, r"x must have shape \[N, C, H, W\]"),
        ({"x": torch.ones(1, 3, 4, 9), "padding": 0}, "height and width of at least 5"),
        ({"weight": torch.ones(4, 3, 3, 3)}, r"weight must have shape \[K, 12, k, k\]"),
        ({"weight": torch.ones(4, 12, 3, 3).double()}, "weight must be torch.float32"),
        ({"bias": torch.ones(3)}, r"bias must have shape \[4\]"),
        ({"scale": 0}, "scale must be at least 1"),
        ({"padding": "same"}, "padding must be an integer"),
        ({"activation": "gelu"}, "activation must be one of"),
        ({"order": "focus"}, "order must be one of"),
    ],
)
def test_spd_conv2d_rejects_invalid_arguments(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        spd_conv2d(**{"x": torch.ones(1, 3, 8, 8), "weight": torch.ones(4, 12, 3, 3)} | overrides)


@pytest.mark.parametrize(
    ("index", "value"),
    [(0, torch.ones(1, 2, 8, 8)), (0, torch.ones(1, 3, 0, 8)), (2, torch.ones(3)), (3, 0), (5, -1)],
)
def test_spd_conv2d_torch_op_validates_arguments(index, value):
    arguments = [*make_conv_inputs(1, 3, 4, 8, 8, 3, 2), 2, 1, 1, "none", False]
    arguments[index] = value
    with pytest.raises(ValueError, match="must"):
        torch.ops.focusops.spd_conv2d(*arguments)
