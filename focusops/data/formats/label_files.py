"""Pairing each image with its own text file, as the YOLO and VisDrone formats require."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from focusops.data.annotations import Sample
from focusops.data.files import describe_paths, list_entries, list_files
from focusops.data.formats.text import read_rows
from focusops.data.image_files import IMAGE_SUFFIXES, verify_images
from focusops.data.paths import find_entry, normalize_name, restore_original_name
from focusops.data.splits import find_split_name
from focusops.errors import InputError

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")
LABEL_DIRECTORY_NAMES = ("annotations", "labels")
_METADATA_STEM_PATTERN = re.compile(
    r"classes|labels|licen[cs]e|readme.*|train|val|valid|test", re.I
)


@dataclass
class ImageSelection:
    """The images of one split.

    Attributes:
        directory_by_image: For each image, the directory that it has in the data set's layout,
            from which its label directory follows. It is not the image's parent if the images are
            stored apart from the labels.
        roots: Directories of that layout whose label files should all have an image.
        split: If not None, only the part of `roots` that has this split's name is meant.
    """

    directory_by_image: dict[Path, Path]
    roots: list[Path] = field(default_factory=list)
    split: str | None = None


@dataclass
class LabelFiles:
    """The label file of each image, or None, and the label files that have no image."""

    label_by_image: dict[Path, Path | None]
    orphan_paths: list[Path]

    def get_paths(self) -> list[Path]:
        """Return the label files that have an image."""
        return [path for path in self.label_by_image.values() if path]

    def read_first_row(self) -> str:
        """Return the first row of any label file, or "" if all are empty."""
        return next((line for path in self.get_paths() for _, line in read_rows(path)), "")

    def read_samples(self) -> list[Sample]:
        """Check the images, and return one sample for each, with no annotations."""
        return verify_images(self.label_by_image)

    def iterate_rows(self, samples: list[Sample]) -> Iterator[tuple[Sample, str, str]]:
        """Yield the sample, location and text of each row in the label files of `samples`."""
        for sample in samples:
            if path := self.label_by_image[sample.image_path]:
                yield from ((sample, *row) for row in read_rows(path))

    def make_warnings(self) -> list[str]:
        """Describe the label files without an image, and the images without a label file."""
        unlabeled_paths = [image for image, label in self.label_by_image.items() if not label]
        descriptions = {
            "label files have no image, and are skipped": self.orphan_paths,
            "images have no label file, and count as background": unlabeled_paths,
        }
        return [
            f"{len(paths)} {description}: {describe_paths(paths)}"
            for description, paths in descriptions.items()
            if paths
        ]


def replace_directory(path: Path, old_names: tuple[str, ...], new_name: str) -> Path | None:
    """Replace the last component of `path` that is in `old_names`, if the new directory exists."""
    for directory in (path, *path.parents):
        if directory.name.lower() in old_names:
            sibling = find_entry(directory.parent, new_name)
            return sibling / path.relative_to(directory) if sibling else None
    return None


def find_label_files(selection: ImageSelection, directory_name: str | None) -> LabelFiles:
    """Find the `.txt` file with the same stem as each image.

    Args:
        selection: The images.
        directory_name: The name that replaces `images` in the path of a label file. With None, the
            label files lie beside the images.

    Returns:
        The pairs. Stems match case-insensitively, and without Label Studio's prefix, only if no
        image matches them exactly.
    """

    @cache
    def get_label_directory(directory: Path) -> Path | None:
        if not directory_name:
            return directory
        sibling = replace_directory(directory, IMAGE_DIRECTORY_NAMES, directory_name)
        return sibling or find_entry(directory, directory_name)

    images_by_directory = defaultdict[Path | None, list[Path]](list)
    for image_path, directory in selection.directory_by_image.items():
        images_by_directory[get_label_directory(directory)].append(image_path)
    files = LabelFiles(dict.fromkeys(selection.directory_by_image), [])
    for label_directory, image_paths in images_by_directory.items():
        if label_directory:
            _pair_files(files, image_paths, label_directory)
    if files.get_paths():
        files.orphan_paths += (
            path
            for root in selection.roots
            for path in _list_label_files(root, selection.split, directory_name)
            if path.parent not in images_by_directory
        )
    return files


def _pair_files(files: LabelFiles, image_paths: list[Path], label_directory: Path) -> None:
    """Add to `files` the label files in `label_directory`, which belong to `image_paths`."""
    # A list may select only some of a directory's images. The others' labels are not orphans.
    all_stems = {
        path.stem
        for directory in {path.parent for path in image_paths}
        for path in list_entries(directory)
        if path.suffix.lower() in IMAGE_SUFFIXES
    } | {path.stem for path in image_paths}
    normalized_stems = set(map(normalize_name, all_stems))
    exact_matches, loose_matches = defaultdict(list), defaultdict(list)
    for path in list_entries(label_directory):
        if path.suffix.lower() != ".txt":
            continue
        if path.stem in all_stems:
            exact_matches[path.stem].append(path)
        elif not _METADATA_STEM_PATTERN.fullmatch(path.stem):
            loose_matches[_normalize_label_stem(path.stem, normalized_stems)].append(path)
    for image_path in image_paths:
        matches = exact_matches[image_path.stem] or loose_matches[normalize_name(image_path.stem)]
        if len(matches) > 1:
            raise InputError(f"{image_path} has two label files, {matches[0]} and {matches[1]}")
        files.label_by_image[image_path] = matches[0] if matches else None
    used_paths = {files.label_by_image[image_path] for image_path in image_paths}
    files.orphan_paths += (
        x for paths in loose_matches.values() for x in paths if x not in used_paths
    )


def _normalize_label_stem(stem: str, normalized_image_stems: set[str]) -> str:
    """Return the normalized stem of the image that a label file's `stem` probably refers to."""
    if normalize_name(stem) in normalized_image_stems:
        return normalize_name(stem)
    name = Path(normalize_name(restore_original_name(stem)))
    return name.stem if name.suffix in IMAGE_SUFFIXES else name.name


def _list_label_files(root: Path, split: str | None, directory_name: str | None) -> Iterator[Path]:
    """Yield the label files that belong to the images under `root`, or to one `split` of them."""
    if directory_name:
        root = replace_directory(root, IMAGE_DIRECTORY_NAMES, directory_name) or root
    for path in list_files(root, {".txt"}) if root.is_dir() else []:
        is_in_split = not split or split == find_split_name(path.parent.relative_to(root).parts)
        is_label = not directory_name or directory_name in map(str.lower, path.parts)
        if is_in_split and is_label and not _METADATA_STEM_PATTERN.fullmatch(path.stem):
            yield path
