"""Checks of scalar arguments. Each error names the argument and its value."""

import numbers
from typing import Any, NoReturn

import numpy as np
import torch


def raise_invalid_choice(name: str, value: object, choices: tuple[object, ...]) -> NoReturn:
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise_invalid_choice(name, value, choices)


def check_float(name: str, value: Any) -> float:
    """Return `value`, a real number or a 0-dimensional array, as a float."""
    if type(value) is float:
        return value
    is_scalar_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0
    is_number = isinstance(value, numbers.Real | torch.SymFloat) and not isinstance(value, bool)
    if not (is_scalar_array or is_number):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def check_positive_float(name: str, value: object) -> float:
    result = check_float(name, value)
    if not result > 0:
        raise ValueError(f"{name} must be positive, got {result}")
    return result


def check_unit_interval(name: str, value: object) -> float:
    result = check_float(name, value)
    if not 0 <= result <= 1:
        raise ValueError(f"{name} must lie in [0, 1], got {value!r}")
    return result


def check_int(name: str, value: Any, minimum: int) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value
