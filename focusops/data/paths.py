"""Resolving the paths in label files, which may have been written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from focusops.data.files import list_entries, list_files
from focusops.data.image_files import IMAGE_SUFFIXES
from focusops.data.splits import find_split_name, parse_split_name
from focusops.errors import InputError

IMAGE_OPTIONS_HINT = (
    "if the images are elsewhere, pass their directory with --images, --train-images or "
    "--val-images"
)
# Label Studio puts this before the name of each uploaded or downloaded file.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)", re.IGNORECASE)


def make_absolute(path: Path) -> Path:
    """Return `path` without relative components. Unlike `resolve`, this keeps symbolic links."""
    return Path(os.path.abspath(path))


def split_path(text: str) -> tuple[str, ...]:
    """Return the components of a POSIX or Windows path."""
    return tuple(part for part in re.split(r"[/\\]", text) if part not in ("", "."))


def normalize_name(name: str) -> str:
    """Remove the differences that macOS and Windows ignore in a file name."""
    return unicodedata.normalize("NFC", name).lower()


def restore_original_name(name: str) -> str:
    """Undo Label Studio's changes to a path: a URL's query and escapes, and the upload prefix."""
    *directories, file_name = split_path(unquote(name.rpartition("?d=")[2]).split("?")[0]) or [""]
    return "/".join([*directories, _UPLOAD_PREFIX_PATTERN.sub("", file_name)])


def find_entry(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that is called `name`, in any letter case."""
    if os.path.exists(directory / name):
        return directory / name
    key = normalize_name(name)
    return next((x for x in list_entries(directory) if normalize_name(x.name) == key), None)


def join_existing(directory: Path, parts: Sequence[str]) -> Path | None:
    """Return the existing path `directory / parts`, matching each part in any letter case."""
    for part in parts:
        if not (entry := find_entry(directory, part)):
            return None
        directory = entry
    return make_absolute(directory)


def relocate_path(directory: Path, text: str) -> Path | None:
    """Return the longest trailing part of the path `text` that exists under `directory`."""
    parts = [part for part in split_path(text) if part != ".."]
    for start in range(get_last_suffix_start(parts) + 1):
        if path := join_existing(directory, parts[start:]):
            return path
    return None


def get_last_suffix_start(parts: Sequence[str]) -> int:
    """Return how many leading `parts` a moved path may lose.

    The component that names its split must stay, or val/images would match any `images`.
    """
    if len(parts) > 1 and parse_split_name(parts[-2]) and not parse_split_name(parts[-1]):
        return len(parts) - 2
    return max(len(parts) - 1, 0)


class PathIndex:
    """Looks up `paths` by the longest case-insensitive match of trailing components."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths_by_suffix = defaultdict[tuple[str, ...], list[Path]](list)
        for path in paths:
            parts = split_path(normalize_name(str(path)))
            for start in range(len(parts)):
                self._paths_by_suffix[parts[start:]].append(path)

    def find_matches(self, name: str) -> list[Path]:
        """Return the paths that share the most trailing components with `name`, at least one."""
        for variant in (name, unquote(name.rpartition("?d=")[2]), restore_original_name(name)):
            parts = split_path(normalize_name(variant))
            for start in range(len(parts)):
                if matches := self._paths_by_suffix.get(parts[start:]):
                    return matches
        return []


class ImageIndex:
    """Resolves the image names in one label file.

    Args:
        directory: Contains the images, at any depth. It is listed only if a name needs a search.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = make_absolute(directory)
        self._name_by_path: dict[Path, str] = {}

    def find_image(self, location: str, name: str) -> Path:
        """Return the image that `name` refers to, or raise an `InputError` about `location`."""
        matches = self._find_matches(name)
        if not matches:
            raise InputError(
                f"{location}: expected the name of an image in {self.directory}, "
                f"got {name[:200]!r}; {IMAGE_OPTIONS_HINT}"
            )
        if len(matches) > 1:
            raise InputError(f"{location}: {name[:200]!r} could be {matches[0]} or {matches[1]}")
        first_name = self._name_by_path.setdefault(matches[0], name)
        if split_path(first_name) != split_path(name):
            raise InputError(
                f"{location}: {matches[0]} is listed twice, as {first_name!r} and as {name!r}"
            )
        return matches[0]

    def _find_matches(self, name: str) -> list[Path]:
        path = self.directory / name.replace("\\", "/")
        if os.path.isfile(path):
            return [path]
        # Splits often reuse file names, so val/1.jpg must not match train/1.jpg.
        split = find_split_name(split_path(name)[-3:-1])
        return [
            match
            for match in self._path_index.find_matches(name)
            if not split
            or find_split_name(match.parent.relative_to(self.directory).parts) in (split, None)
        ]

    @cached_property
    def _path_index(self) -> PathIndex:
        return PathIndex(list_files(self.directory, IMAGE_SUFFIXES))
