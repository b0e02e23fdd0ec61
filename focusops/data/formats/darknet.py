"""Darknet's `obj.data`, and the `train.txt` image lists that CVAT and Ultralytics also use."""

import os
from functools import cache
from pathlib import Path

from focusops.data.formats.label_files import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    replace_directory,
)
from focusops.data.formats.text import read_lines, read_rows, split_floats
from focusops.data.formats.yolo import YoloMetadata
from focusops.data.image_files import IMAGE_SUFFIXES
from focusops.data.paths import (
    ImageIndex,
    get_last_suffix_start,
    make_absolute,
    relocate_path,
    split_path,
)
from focusops.data.splits import parse_split_name
from focusops.errors import InputError


class DarknetConfig:
    """A parsed `obj.data`, with the interface of `DataConfig`.

    Args:
        path: A file with one `key = value` on each line.
    """

    def __init__(self, path: Path) -> None:
        self.path = make_absolute(path)
        self._values = {}
        for location, line in read_rows(path):
            key, separator, value = line.partition("=")
            if not separator:
                raise InputError(f"{location}: expected key = value, got {line[:100]!r}")
            self._values[key.strip()] = value.partition(" #")[0].strip()

    def get_split_entries(self) -> dict[str, list[str]]:
        """Return the image list of each split, as the file spells it."""
        return {
            parse_split_name(key) or key: [value]
            for key, value in self._values.items()
            if key != "names" and value.lower().endswith(".txt")
        }

    def resolve_entry(self, entry: str) -> Path | None:
        """Return the file that `entry` means. CVAT adds a `data/` that its export lacks."""
        is_existing = os.path.isabs(entry) and os.path.exists(entry)
        return Path(entry) if is_existing else relocate_path(self.path.parent, entry)

    def read_metadata(self) -> YoloMetadata:
        """Return the class names, from the file that the `names` key refers to."""
        if "names" not in self._values:
            return YoloMetadata(self.path, [])
        if not (path := self.resolve_entry(self._values["names"])):
            raise InputError(f"{self.path}: names is {self._values['names']!r}, which is missing")
        return read_names_file(path)


def read_names_file(path: Path) -> YoloMetadata:
    """Read a file with one class name on each line, such as `obj.names` or `classes.txt`."""
    return YoloMetadata(path, [name for _, name in read_lines(path)])


def is_image_list(path: Path) -> bool:
    """Return whether a text file lists images. In WIDER FACE's, a number follows each name."""
    lines = [line.strip('"') for _, line in read_rows(path)]
    has_image = any(os.path.splitext(line)[1].lower() in IMAGE_SUFFIXES for line in lines)
    return has_image and not any(map(split_floats, lines))


def read_image_list(path: Path, root: Path, image_directory: Path | None) -> dict[Path, Path]:
    """Find the images that a text file lists.

    Args:
        path: Has one path on each line: absolute, or relative to this file or to `root`.
        root: The directory of the data set.
        image_directory: Where the images are, if they are not under `root`.

    Returns:
        The `directory_by_image` of an `ImageSelection`.
    """
    rows = [(location, line.strip('"')) for location, line in read_rows(path)]
    if not rows:
        raise InputError(f"{path} lists no images")

    @cache
    def find_directory(parts: tuple[str, ...]) -> Path | None:
        """Return the directory that `parts` means here. Only its label directory may exist."""
        for start in range(get_last_suffix_start(parts) + 1):
            for base in (path.parent, root):
                directory = make_absolute(base.joinpath(*parts[start:]))
                siblings = (
                    replace_directory(directory, IMAGE_DIRECTORY_NAMES, name)
                    for name in LABEL_DIRECTORY_NAMES
                )
                if any(x and os.path.isdir(x) for x in (directory, *siblings)):
                    return directory
        return None

    index, directory_by_image = ImageIndex(image_directory or root), {}
    for location, name in rows:
        parts = split_path(name)
        directory = find_directory(parts[:-1])
        candidates = [path.parent / name.replace("\\", "/")]
        candidates += [directory / parts[-1]] if directory and parts else []
        candidates += [root.parent.joinpath(*parts)]
        image_path = None if image_directory else next(filter(os.path.isfile, candidates), None)
        image_path = make_absolute(image_path or index.find_image(location, name))
        directory_by_image[image_path] = (
            directory if image_directory and directory else image_path.parent
        )
    return dict(sorted(directory_by_image.items()))
