"""Inputs, Hypothesis strategies and the oracle of the convolution tests."""

import torch
from hypothesis import strategies as st

from focusops import reference
from support.boxes import make_strided


def make_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def make_channel_slice(x):
    return make_channels_last(torch.cat([x, x], 1))[:, : x.shape[1]]


LAYOUTS = [torch.Tensor.contiguous, make_channels_last, make_channel_slice, make_strided]


def make_conv_inputs(batch_size, in_channels, out_channels, height, width, kernel_size, scale):
    generator = torch.Generator().manual_seed(0)
    shapes = (
        (batch_size, in_channels, height, width),
        (out_channels, scale**2 * in_channels, kernel_size, kernel_size),
    )
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in (*shapes, out_channels))
    return x, weight / weight[0].numel() ** 0.5, bias


def assert_close_to_reference(actual, expected, tolerance=1e-5):
    """`tolerance` is relative to the largest magnitude in `expected`, or to 1 if that is less."""
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max().clamp(min=1)


@st.composite
def conv_cases(draw, max_size=30, max_channels=70):
    kernel_size, scale = draw(st.sampled_from([3, 3, 1, 2, 5])), draw(st.sampled_from([2, 1, 3]))
    padding = draw(st.none() | st.integers(0, 3))
    sides = st.integers(1 if padding is None else kernel_size * scale, max_size)
    channel_counts = st.sampled_from([1, 3, 8, 16]) | st.integers(1, max_channels)
    sizes = map(draw, (st.integers(1, 3), channel_counts, channel_counts, sides, sides))
    x, weight, bias = make_conv_inputs(*sizes, kernel_size, scale)
    options = {
        "scale": scale,
        "padding": padding,
        "activation": draw(st.sampled_from([None, "relu", "silu"])),
    }
    return draw(st.sampled_from(LAYOUTS)), x, weight, bias if draw(st.booleans()) else None, options


def run_float64_reference(x, weight, bias, **options):
    bias = None if bias is None else bias.double()
    return reference.spd_conv2d(x.double(), weight.double(), bias, **options)
