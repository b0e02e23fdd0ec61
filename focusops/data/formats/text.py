"""Parsing that the line-based label formats share. A `location` is a `path:line` string."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from focusops.data.files import read_text
from focusops.errors import InputError

# A spreadsheet's error value, such as #N/A, is not a comment.
_COMMENT_PATTERN = re.compile(r"#+(\s|$)")
_DECIMAL_COMMA_PATTERN = re.compile(r"[\d,][ \t;]+\"?-?\d+,\d")


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each non-empty line of `path`, without trailing separators."""
    for line_number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), start=1):
        # Concatenated files have a byte order mark at the start of each part.
        if line := line.lstrip("\ufeff").strip().rstrip(",; \t"):
            yield f"{path}:{line_number}", line


def read_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the results of `read_lines` that are not `#` comments."""
    return (row for row in read_lines(path) if not _COMMENT_PATTERN.match(row[1]))


def split_floats(line: str) -> list[float]:
    """Return the finite numbers that make up `line`, or an empty list if it has anything else.

    The separator is a semicolon, a comma or whitespace. A line with two kinds is rejected, because
    it probably has decimal commas.
    """
    separator = next((character for character in ";," if character in line), None)
    try:
        values = [float(field.strip('"')) for field in line.split(separator)]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []


def make_row_error(location: str, line: str, description: str) -> InputError:
    """Return the error for a `line` that lacks the fields in `description`."""
    hint = "; write decimals with a point" if _DECIMAL_COMMA_PATTERN.search(line) else ""
    return InputError(f"{location}: expected {description}, got {line[:100]!r}{hint}")


def parse_floats(location: str, line: str, field_count: int, description: str) -> list[float]:
    """Parse a line of finite numbers.

    Args:
        location: The prefix of an error message.
        line: The text to parse, as in `split_floats`.
        field_count: The required number of values.
        description: Names the fields in an error message.

    Returns:
        `field_count` values.
    """
    values = split_floats(line)
    if len(values) != field_count:
        raise make_row_error(location, line, description)
    return values


def parse_index(location: str, name: str, value: float, limit: int) -> int:
    """Return `value` as an integer in `[0, limit)`, or raise an `InputError` that names `name`."""
    if not (value.is_integer() and 0 <= value < limit):
        raise InputError(
            f"{location}: {name} must be an integer from 0 to {limit - 1}, got {value:g}"
        )
    return int(value)
