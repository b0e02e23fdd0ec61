"""Finding the image files that a COCO file lists."""

import os
import sys
from collections.abc import Iterable
from itertools import starmap, takewhile
from operator import eq
from pathlib import Path

from focusops.data.annotations import Sample
from focusops.data.files import list_entries
from focusops.data.formats.coco_document import (
    CocoDocument,
    Entry,
    Id,
    get_original_id,
    normalize_id,
)
from focusops.data.image_files import verify_images
from focusops.data.paths import ImageIndex, PathIndex, make_absolute, split_path
from focusops.data.splits import parse_split_name
from focusops.errors import InputError


def read_samples(
    document: CocoDocument, image_directory: Path | None, require_images: bool
) -> dict[Id, Sample]:
    """Return a sample without annotations for each image id. See `read_coco` for the arguments."""
    entry_by_id = document.index_entries("images", "file_name" if require_images else "id")
    if require_images:
        samples = verify_images(find_coco_images(document, image_directory))
    else:
        samples = [_make_declared_sample(entry) for _, entry in entry_by_id.values()]
    for (location, entry), sample in zip(entry_by_id.values(), samples, strict=True):
        sample.image_id = get_original_id(entry)
        declared_size = entry.get("width"), entry.get("height")
        is_checked = require_images and all(declared_size)
        if is_checked and tuple(map(normalize_id, declared_size)) != sample.image_size:
            raise InputError(
                f"{location} has size {declared_size}, but {sample.image_path} is "
                f"{sample.image_size} after EXIF transposition"
            )
    return dict(zip(entry_by_id, samples, strict=True))


def find_coco_images(document: CocoDocument, image_directory: Path | None) -> list[Path]:
    """Return the file of each entry in the list of images."""
    entries = [
        (location, str(entry["file_name"]))
        for location, entry in document.iterate_entries("images", "file_name")
    ]
    names = [name for _, name in entries]
    index = ImageIndex(_select_directory(make_absolute(document.path), image_directory, names))
    return [index.find_image(location, name) for location, name in entries]


def read_image_ids(label_path: Path, image_paths: Iterable[Path]) -> dict[Path, Id]:
    """Look up images in a COCO file.

    Args:
        label_path: The JSON file.
        image_paths: Each is matched to the `file_name` with the most trailing path components in
            common. The files are not opened.

    Returns:
        The id of each image that the file lists.

    Raises:
        InputError: An image matches several entries equally well, or the reverse.
    """
    path_by_absolute_path = {make_absolute(path): path for path in image_paths}
    index = PathIndex(path_by_absolute_path)
    candidates: dict[Path, list[tuple[int, str, Entry]]] = {}
    entries = CocoDocument(label_path).index_entries("images", "file_name")
    for location, entry in entries.values():
        name = str(entry["file_name"])
        matches = index.find_matches(name)
        if len(matches) > 1:
            raise InputError(f"{location}: {name[:200]!r} could be {matches[0]} or {matches[1]}")
        for path in matches:
            pairs = zip(path.parts[::-1], split_path(name)[::-1], strict=False)
            common_parts = takewhile(bool, starmap(eq, pairs))
            candidates.setdefault(path, []).append((sum(common_parts), location, entry))
    id_by_path = {}
    for path, scored_entries in candidates.items():
        best, *others = sorted(scored_entries, key=lambda scored_entry: -scored_entry[0])
        if others and others[0][0] == best[0]:
            raise InputError(f"{path} could be {best[1]} or {others[0][1]}")
        id_by_path[path_by_absolute_path[path]] = get_original_id(best[2])
    return id_by_path


def _make_declared_sample(entry: Entry) -> Sample:
    """Describe an image without opening it. A missing size clips nothing."""
    sides = (normalize_id(entry.get(key)) for key in ("width", "height"))
    width, height = (x if isinstance(x, int) and x > 0 else sys.maxsize for x in sides)
    return Sample(Path(str(entry.get("file_name", entry["id"]))), (width, height))


def _select_directory(label_path: Path, image_directory: Path | None, names: list[str]) -> Path:
    """Return the narrowest directory to search, because splits often reuse file names."""

    def contains_any(directory: Path, relative_paths: Iterable[str]) -> bool:
        return any(os.path.isfile(directory / path) for path in relative_paths)

    root = image_directory or label_path.parent
    relative_paths = [name.replace("\\", "/") for name in names]
    if contains_any(root, relative_paths):
        return root
    if not image_directory and root.name.lower() == "annotations":
        root = root.parent
        if contains_any(root, relative_paths):
            return root
    # The images of instances_val2017.json are in val2017 or images/val2017.
    subset, split = label_path.stem.removeprefix("instances_"), parse_split_name(label_path.stem)
    directories = [x for x in (*list_entries(root / "images"), *list_entries(root)) if x.is_dir()]
    candidates = [path for path in directories if path.name == subset]
    candidates += (path for path in directories if split and parse_split_name(path.name) == split)
    candidates += [path / "images" for path in (*candidates, root)]
    relative_paths += (path.rpartition("/")[2] for path in relative_paths.copy())
    return next((x for x in candidates if x.is_dir() and contains_any(x, relative_paths)), root)
