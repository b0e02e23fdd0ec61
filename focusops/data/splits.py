"""The names of splits, the choice of one, and the images that two of them share."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.files import describe_paths
from focusops.errors import InputError

# Matches a word in a name such as Validation, train2017, obj_valid_data or DET-test-dev.
_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(?:(train|test)(?:ing|set)?|(val)(?:id|idation|set)?)(?![a-z])"
)


class MissingSplitError(InputError):
    """A `data.yaml` names a split whose images do not exist."""


@dataclass(frozen=True)
class Split:
    """A part of a data set that has been located, but not read.

    Attributes:
        read: Reads its labels, and checks its images.
        list_images: Returns its image files, without opening them.
    """

    read: Callable[[], AnnotationSet]
    list_images: Callable[[], Iterable[Path]]


@dataclass(frozen=True)
class Layout:
    """The splits at one path.

    Attributes:
        splits: By name. The only key is None if the path has no splits.
        is_inferred: The splits were recognized by their names, and not listed by the user.
        warnings: Messages about files that belong to no split.
    """

    splits: dict[str | None, Split]
    is_inferred: bool = False
    warnings: list[str] = field(default_factory=list)

    def list_images(self, name: str | None) -> list[Path]:
        """Return the images of the split `name`, or none if it is absent or cannot be read."""
        try:
            return list(self.splits[name].list_images()) if name in self.splits else []
        except InputError:  # The error is reported when that split is read.
            return []

    def select_split(self, path: Path, requested: str | None, default: str) -> str | None:
        """Return the key of the split `requested`, or else of the only one, or of `default`."""
        if requested is None and len(self.splits) == 1:
            return next(iter(self.splits))
        name = requested or default
        for key in (name, name.lower(), parse_split_name(name)):
            if key and key in self.splits:
                return key
        if None in self.splits:
            if parse_split_name(name) in {find_split_name(path.parts[-2:])} - {None}:
                return None  # `path` is that split itself.
            raise InputError(f"{path} has no splits, got --split {name}")
        raise InputError(
            f"{path} has no {name} split, only {', '.join(map(str, self.splits))}; pass the path "
            "of one, or select it with --split in `eval` and `inspect`"
        )


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" if a file or directory `name` mentions exactly one."""
    splits = {match[1] or match[2] for match in _SPLIT_PATTERN.finditer(name.lower())}
    return splits.pop() if len(splits) == 1 else None


def is_split_name(name: str) -> bool:
    """Return whether `name` is the name of a split and nothing else, such as `valid`."""
    return bool(_SPLIT_PATTERN.fullmatch(name.lower()))


def find_split_name(parts: Sequence[str]) -> str | None:
    """Return the split that the path components `parts` name.

    A component that is only a split's name, such as `val`, outranks one such as `train_station`.
    """
    exact_parts = filter(is_split_name, parts)
    return next(filter(None, map(parse_split_name, [*exact_parts, *parts])), None)


def find_shared_images(paths: Iterable[Path], other_paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` that are the same file as one of `other_paths`, also through a link."""
    other_files = {path.resolve() for path in other_paths}
    return [path for path in paths if path.resolve() in other_files]


def find_copied_images(paths: Sequence[Path], other_paths: Sequence[Path]) -> list[Path]:
    """Return the `paths` that have the same bytes as one of `other_paths`."""
    size_by_path = {path: path.stat().st_size for path in (*paths, *other_paths)}
    # Only a file whose size occurs on both sides is read.
    sizes = set(map(size_by_path.get, paths)) & set(map(size_by_path.get, other_paths))
    digest_by_path = {
        path: hashlib.sha256(path.read_bytes()).digest()
        for path, size in size_by_path.items()
        if size in sizes
    }
    other_digests = set(map(digest_by_path.get, other_paths)) - {None}
    return [path for path in paths if digest_by_path.get(path) in other_digests]


def exclude_images(
    dataset: AnnotationSet, other_paths: Iterable[Path], other_name: str
) -> AnnotationSet:
    """Return `dataset` without the images in `other_paths`, and with a warning that counts them."""
    shared_paths = find_shared_images((x.image_path for x in dataset.samples), other_paths)
    if not shared_paths:
        return dataset
    warning = (
        f"{len(shared_paths)} images are excluded because they are also in {other_name}: "
        f"{describe_paths(shared_paths)}"
    )
    excluded_paths = set(shared_paths)
    samples = [sample for sample in dataset.samples if sample.image_path not in excluded_paths]
    if not samples:
        raise InputError(
            f"every training image of {dataset.source} is also in {other_name}; to train on them "
            "anyway, pass the path of the training split itself"
        )
    return replace(dataset, samples=samples, warnings=[*dataset.warnings, warning])
