"""Assertions that several test modules share."""

import torch


def assert_bitwise_equal(actual, expected):
    """Compare nested tensors exactly, on any devices. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
