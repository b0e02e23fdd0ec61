"""COCO labels: one JSON file with lists of images, categories and annotations."""

import math
from pathlib import Path
from typing import Any

from focusops.data.annotations import (
    MAX_NORMALIZED_COORDINATE,
    AnnotationSet,
    CategoryIds,
    Sample,
    compute_bounds,
)
from focusops.data.files import describe_paths
from focusops.data.formats.coco_document import (
    SCALAR_TYPES,
    CocoDocument,
    Entry,
    get_original_id,
    normalize_id,
)
from focusops.data.formats.coco_images import read_samples
from focusops.errors import InputError


def read_coco(
    label_path: Path,
    image_directory: Path | None,
    require_images: bool = True,
    is_version_1: bool = False,
) -> AnnotationSet:
    """Read a data set in the COCO format.

    Args:
        label_path: The JSON file. Category ids may have gaps.
        image_directory: Contains the images, at any depth. By default they are searched for
            around `label_path`.
        require_images: If False, no image is opened, and sizes come from the file.
        is_version_1: Ignores CVAT's rotation, and accepts boxes that look like fractions.

    Returns:
        The samples and their classes. Categories with the same name are one class. Annotations
        with `iscrowd` or `ignore` are marked as ignore regions.
    """
    document = CocoDocument(label_path)
    category_by_id = document.index_entries("categories", "name")
    name_by_id = {key: _get_name(entry) for key, (_, entry) in category_by_id.items()}
    classes = _collect_classes(document)
    label_by_name = {name: label for label, name in enumerate(classes)}
    sample_by_id = read_samples(document, image_directory, require_images)

    for location, entry in document.iterate_entries("annotations", "image_id", "category_id"):
        image_id, category_id = normalize_id(entry["image_id"]), normalize_id(entry["category_id"])
        if image_id not in sample_by_id or category_id not in name_by_id:
            key = "category_id" if image_id in sample_by_id else "image_id"
            raise InputError(f"{location}: {key} {entry[key]!r} is not listed")
        is_crowd = _parse_flag(location, entry, "iscrowd")
        box = parse_box(location, entry)
        area = _parse_numbers([entry.get("area")])
        sample_by_id[image_id].add_annotation(
            box if is_version_1 else _apply_rotation(location, entry, box),
            label_by_name[name_by_id[category_id]],
            location,
            _parse_flag(location, entry, "ignore") or is_crowd,
            area=area[0] if area else None,
            is_crowd=is_crowd,
            allow_outside=True,
        )
    samples = list(sample_by_id.values())
    warnings = [] if is_version_1 else _check_box_units(label_path, samples)
    warnings += (
        f"the category {name!r} is Roboflow's parent of the others, and is not a class"
        for name in set(name_by_id.values()) - classes.keys()
    )
    names = {get_original_id(entry): _get_name(entry) for _, entry in category_by_id.values()}
    return AnnotationSet(samples, classes, "coco", warnings=warnings, name_by_category_id=names)


def read_categories(label_path: Path) -> CategoryIds:
    """Return the id of each category name in the COCO file at `label_path`."""
    entries = CocoDocument(label_path).iterate_entries("categories", "id", "name")
    return {_get_name(entry): get_original_id(entry) for _, entry in entries}


def _get_name(category: Entry) -> str:
    return str(category["name"]).strip()


def _collect_classes(document: CocoDocument) -> CategoryIds:
    """Return the classes, without the unused category that Roboflow lists as the others' parent."""
    categories = [entry for _, entry in document.iterate_entries("categories", "id", "name")]
    if len(categories) > 1 and categories[0].get("supercategory") == "none":
        parent, *children = categories
        parent_id = normalize_id(parent["id"])
        annotations = document.iterate_entries("annotations", "category_id")
        if all(child.get("supercategory") == parent["name"] for child in children) and all(
            normalize_id(entry["category_id"]) != parent_id for _, entry in annotations
        ):
            categories = children
    return {_get_name(entry): get_original_id(entry) for entry in categories}


def _parse_flag(location: str, entry: Entry, key: str) -> bool:
    value = entry.get(key)
    if value not in (None, 0, 1, "0", "1"):
        raise InputError(f"{location}: {key} must be 0 or 1, got {value!r:.100}")
    return value in (1, "1")


def _parse_numbers(raw_values: Any) -> list[float]:
    """Return a list of finite numbers as floats, and an empty list for anything else."""
    if not isinstance(raw_values, list) or any(type(x) not in SCALAR_TYPES for x in raw_values):
        return []
    try:
        values = [float(value) for value in raw_values]
    except (ValueError, OverflowError):  # fmt: skip
        return []
    return values if all(map(math.isfinite, values)) else []


def parse_box(location: str, entry: Entry) -> list[float]:
    """Return the `bbox` of an annotation, or else the bounds of its polygons."""
    raw_box, polygons = entry.get("bbox"), entry.get("segmentation")
    box = _parse_numbers(raw_box)
    if not raw_box and isinstance(polygons, list):
        coordinates = [value for polygon in polygons for value in _parse_numbers(polygon)]
        box = compute_bounds(coordinates) if coordinates and len(coordinates) % 2 == 0 else []
    if len(box) != 4:
        raise InputError(f"{location}: bbox must be x, y, w and h, got {raw_box!r:.100}")
    return box


def _apply_rotation(location: str, entry: Entry, box: list[float]) -> list[float]:
    """Return the bounds of a CVAT box, which is rotated about its center by an attribute."""
    attributes = entry.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    x, y, w, h = box
    if not rotation or min(w, h) < 0:
        return box
    if not (degrees := _parse_numbers([rotation])):
        raise InputError(f"{location}: attributes.rotation must be degrees, got {rotation!r:.100}")
    # Rounding makes multiples of 90 degrees exact.
    cos, sin = (round(abs(f(math.radians(degrees[0]))), 15) for f in (math.cos, math.sin))
    width, height = w * cos + h * sin, w * sin + h * cos
    return [x + (w - width) / 2, y + (h - height) / 2, width, height]


def _check_box_units(label_path: Path, samples: list[Sample]) -> list[str]:
    """Reject a file whose boxes are all fractions, and return a warning if only some are."""
    labeled_samples = [sample for sample in samples if sample.annotations]
    paths = [sample.image_path for sample in labeled_samples if _has_normalized_boxes(sample)]
    cause = "look like fractions of the image's size (0 to 1), but a COCO bbox is in pixels"
    if paths and len(paths) == len(labeled_samples):
        raise InputError(
            f"{label_path}: the boxes {cause}, got {labeled_samples[0].annotations[0].xywh}; "
            "multiply these normalized values by the image's width and height"
        )
    return [f"the boxes of {len(paths)} images {cause}: {describe_paths(paths)}"] if paths else []


def _has_normalized_boxes(sample: Sample) -> bool:
    boxes = [annotation.xywh for annotation in sample.annotations if annotation.xywh]
    is_in_range = all(max(box) <= MAX_NORMALIZED_COORDINATE for box in boxes)
    return is_in_range and any(min(box[2:]) < 1 for box in boxes)
