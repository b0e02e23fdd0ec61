"""Directory listing and text decoding."""

import codecs
import os
import re
import sys
from collections.abc import Container, Sequence
from pathlib import Path

from focusops.errors import InputError

_MAX_DESCRIBED_PATHS = 3
# A directory with one of these files is the output of `train` or `detect`.
_OUTPUT_FILE_NAMES = {"last.safetensors", "detections.json"}
# The default output directories, which an interrupted command leaves without those files.
_OUTPUT_PATH_PATTERN = re.compile(r"(^|/)runs/(train|detect)(-\d+)?$")
# Archivers and file servers create these, and put thumbnails and metadata in them.
_METADATA_DIRECTORY_NAMES = {"__MACOSX", "@eaDir"}


def list_files(directory: Path, suffixes: Container[str]) -> list[Path]:
    """List files recursively, following symbolic links.

    Args:
        directory: The root of the search.
        suffixes: Lowercase suffixes to select, with the dot. Matching is case-insensitive.

    Returns:
        Sorted paths. Hidden files, such as macOS's `._` metadata, are excluded, and so are the
        output directories of `train` and `detect` below `directory`.
    """
    paths: list[Path] = []
    for root, subdirectory_names, file_names in os.walk(
        directory, onerror=_raise_error, followlinks=True
    ):
        current = Path(root)
        depth = len(current.parts) - len(directory.parts)
        if any(map(current.samefile, current.parents[:depth])):
            subdirectory_names.clear()  # A link to an ancestor would recurse forever.
            continue
        names = [name for name in file_names if _get_suffix(name) in suffixes and is_visible(name)]
        if depth and is_output_directory(current, file_names):
            if names or subdirectory_names:
                print(f"Skipping {current}, the output of an earlier command", file=sys.stderr)
            subdirectory_names.clear()
            continue
        subdirectory_names[:] = filter(is_visible, subdirectory_names)
        paths += (current / name for name in names)
    return sorted(paths)


def is_visible(name: str) -> bool:
    """Return whether a file or directory `name` is neither hidden nor an archiver's metadata."""
    return not name.startswith(".") and name not in _METADATA_DIRECTORY_NAMES


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_output_directory(directory: Path, file_names: list[str]) -> bool:
    """Return whether `train` or `detect` wrote `directory`, which contains `file_names`."""
    has_output_file = not _OUTPUT_FILE_NAMES.isdisjoint(file_names)
    return has_output_file or bool(_OUTPUT_PATH_PATTERN.search(directory.as_posix()))


def _raise_error(error: OSError) -> None:
    """Report a directory that cannot be listed, which `os.walk` would skip silently."""
    if Path(error.filename).name != "lost+found":
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, or of a UTF-16 file with a byte order mark."""
    data = path.read_bytes()
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line_number}: must be saved as UTF-8: {error}") from None


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted visible files and subdirectories of `directory`, if it can be listed."""
    try:
        return [directory / name for name in sorted(os.listdir(directory)) if is_visible(name)]
    except (OSError, ValueError):  # fmt: skip
        return []


def describe_paths(paths: Sequence[Path]) -> str:
    """Return the first few of `paths`, for a message."""
    text = ", ".join(map(str, paths[:_MAX_DESCRIBED_PATHS]))
    remaining_count = len(paths) - _MAX_DESCRIBED_PATHS
    return f"{text} and {remaining_count} more" if remaining_count > 0 else text
