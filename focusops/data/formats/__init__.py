"""Label readers, one module per format, and the function that selects one for a path."""

from dataclasses import replace
from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.formats.layouts import find_layout
from focusops.data.splits import Layout, exclude_images
from focusops.errors import InputError


def read_dataset(
    path: Path,
    image_directory: Path | None = None,
    split: str | None = None,
    *,
    default_split: str = "train",
    require_images: bool = True,
) -> AnnotationSet:
    """Read one split of a data set, validate every label, and check every image.

    Args:
        path: A COCO `.json` file, a `data.yaml`, an `obj.data`, a `.txt` list of images, a WIDER
            FACE `.txt` file, or a directory: the root of a data set, or one of its splits.
        image_directory: Where the images are, if they cannot be found from `path`.
        split: The name of a split that `path` must have.
        default_split: Used if `split` is None and `path` has several splits.
        require_images: If False, a COCO file is read without its images.

    Returns:
        The samples and their classes.

    Raises:
        InputError: A file is missing or invalid. The message names the file and the line.
    """
    layout = find_layout(path, image_directory, require_images)
    return read_split(layout, path, split, default_split)


def read_split(layout: Layout, path: Path, split: str | None, default_split: str) -> AnnotationSet:
    """Read one split of the `layout` at `path`. The other arguments are as in `read_dataset`."""
    name = layout.select_split(path, split, default_split)
    dataset = layout.splits[name].read()
    if not dataset.samples:
        raise InputError(f"{path} lists no images")
    is_inferred = layout.is_inferred and name is not None
    warnings = layout.warnings + dataset.warnings
    if not split and name not in (None, default_split):
        warnings.append(f"{path} has no {default_split} split, so its only split, {name}, is read")
    dataset = replace(dataset, split=name, source=path, warnings=warnings, is_inferred=is_inferred)
    if is_inferred and name == "train":
        for other_name in ("val", "test"):
            other_paths = layout.list_images(other_name)
            dataset = exclude_images(dataset, other_paths, f"the {other_name} split")
    return dataset
