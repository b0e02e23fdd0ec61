"""The data that a run with a version 1 checkpoint trains on, which resuming must not change."""

from functools import partial
from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.formats.class_names import find_classes_file
from focusops.data.formats.coco import read_coco
from focusops.data.formats.label_files import ImageSelection, find_label_files, replace_directory
from focusops.data.formats.layouts import find_layout
from focusops.data.formats.visdrone import read_visdrone
from focusops.data.formats.yolo import read_yolo
from focusops.data.image_files import find_images
from focusops.data.paths import make_absolute
from focusops.data.splits import Layout, Split

_IMAGE_SUFFIXES = (".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def find_version_1_layout(path: Path, image_directory: Path | None) -> Layout:
    """Return the layout of `path` without splits, with `labels` preferred to `annotations`.

    A path that version 1 could not read must be a new one, and is read as `find_layout` does.
    """
    if path.suffix.lower() == ".json" and path.is_file():
        return Layout(
            {None: Split(partial(read_coco, path, image_directory, is_version_1=True), list)}
        )
    dataset = _read_directory(make_absolute(path), image_directory) if path.is_dir() else None
    return (
        Layout({None: Split(lambda: dataset, list)})
        if dataset
        else find_layout(path, image_directory)
    )


def _read_directory(directory: Path, image_directory: Path | None) -> AnnotationSet | None:
    if image_directory:
        image_root, label_root = make_absolute(image_directory), directory
    else:
        image_root = directory / "images" if (directory / "images").is_dir() else directory
        siblings = (
            replace_directory(image_root, ("images",), x) for x in ("labels", "annotations")
        )
        label_root = next((x for x in siblings if x and x.is_dir()), image_root)
    directory_by_image = {
        path: label_root / path.parent.relative_to(image_root)
        for path in find_images(image_root)
        if path.suffix.lower() in _IMAGE_SUFFIXES
    }
    files = find_label_files(ImageSelection(directory_by_image, [label_root]), None)
    if not files.get_paths():
        return None
    if label_root.name == "annotations":
        return read_visdrone(files)
    return read_yolo(files, find_classes_file(label_root))
