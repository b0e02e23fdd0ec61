"""Conversions between NumPy arrays and tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def from_numpy(name: str, array: np.ndarray) -> Tensor:
    """Return `array`, the argument `name`, as a tensor that shares its memory where torch can."""
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array)
    dtype, flags = array.dtype, array.flags
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold integers or floats of up to 64 bits, got {dtype}")
    # torch shares only aligned, writeable memory in native byte order, with strides that are
    # non-negative multiples of the item size.
    if not (flags.carray and dtype.isnative and array.size > 1):
        has_valid_strides = all(
            stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides
        )
        if not (has_valid_strides and flags.behaved and dtype.isnative):
            array = array.astype(dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def are_numpy_arrays(*values: object) -> bool:
    """Return whether all `values` are NumPy arrays, and no compiler is tracing them."""
    for value in values:
        if type(value) is not np.ndarray:
            return False
    return not torch.compiler.is_compiling()


def to_input_type(first_input: object, result: Tensor) -> Any:
    """Return `result` as a NumPy array, unless `first_input` is a tensor."""
    return result if isinstance(first_input, Tensor) else result.numpy()
