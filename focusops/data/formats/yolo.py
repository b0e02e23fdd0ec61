"""YOLO labels: one text file per image, with a class and a normalized shape on each line."""

from dataclasses import dataclass
from pathlib import Path

from focusops.data.annotations import MAX_NORMALIZED_COORDINATE, AnnotationSet, compute_bounds
from focusops.data.formats.label_files import LabelFiles
from focusops.data.formats.text import make_row_error, parse_index, split_floats
from focusops.errors import InputError

# Without class names, a class index of at least this value is treated as an error.
MAX_CLASS_COUNT = 10_000
_BOX_FIELD_COUNT = 4
_MIN_POLYGON_FIELD_COUNT = 6


@dataclass(frozen=True)
class YoloMetadata:
    """What the label files themselves do not say.

    Attributes:
        path: The file that this was read from.
        class_names: In label order.
        keypoint_field_count: The number of values after each box in a pose data set.
    """

    path: Path
    class_names: list[str]
    keypoint_field_count: int = 0

    def __post_init__(self) -> None:
        if len(set(self.class_names)) < len(self.class_names):
            raise InputError(f"{self.path} has duplicate class names: {self.class_names}")


def read_yolo(files: LabelFiles, metadata: YoloMetadata | None) -> AnnotationSet:
    """Read a data set in the YOLO format.

    Args:
        files: The images and their label files.
        metadata: Without it, each class is named by its index.

    Returns:
        The samples and their classes. A polygon or an oriented box becomes its bounding box.
    """
    names = metadata.class_names if metadata else []
    keypoint_field_count = metadata.keypoint_field_count if metadata else 0
    class_title = f"the class (from {metadata.path})" if metadata and names else "the class"
    samples, warnings = files.read_samples(), files.make_warnings()
    class_count, track_locations = len(names), []
    for sample, location, line in files.iterate_rows(samples):
        class_field, *values = split_floats(line) or [0.0]
        extra_count = len(values) - _BOX_FIELD_COUNT
        if extra_count == 1 and values[-1].is_integer():  # CVAT appends a track id.
            track_locations.append(location)
            values.pop()
        elif extra_count == keypoint_field_count:
            del values[_BOX_FIELD_COUNT:]
        box = _convert_to_pixels(location, line, values, sample.image_size)
        label = parse_index(location, class_title, class_field, len(names) or MAX_CLASS_COUNT)
        class_count = max(class_count, label + 1)
        sample.add_annotation(box, label, location)
    if track_locations:
        warnings.append(
            f"{len(track_locations)} rows have a sixth value, which is skipped as a track id; "
            f"the first is {track_locations[0]}"
        )
    if not names:
        names = [str(label) for label in range(class_count)]
        warnings.append(
            "classes are named by index, because no data.yaml or classes.txt names them"
        )
    return AnnotationSet(
        samples, {name: label for label, name in enumerate(names)}, "yolo", warnings=warnings
    )


def _convert_to_pixels(
    location: str, line: str, values: list[float], image_size: tuple[int, int]
) -> list[float]:
    """Return the xywh box for the normalized `values` of a cxcywh box or of a polygon."""
    is_polygon = len(values) >= _MIN_POLYGON_FIELD_COUNT and len(values) % 2 == 0
    if len(values) != _BOX_FIELD_COUNT and not is_polygon:
        description = "class, cx, cy, w and h, or a class and a polygon's points"
        if len(values) == _BOX_FIELD_COUNT + 1:
            description += ", without the confidence that predictions have"
        elif len(values) > _BOX_FIELD_COUNT:
            description += " (keypoints need kpt_shape in data.yaml)"
        raise make_row_error(location, line, description)
    if max(values) > MAX_NORMALIZED_COORDINATE:
        raise InputError(
            f"{location}: YOLO boxes are fractions of the image's size, got {line[:100]!r}"
        )
    pixels = [value * image_size[index % 2] for index, value in enumerate(values)]
    if is_polygon:
        return compute_bounds(pixels)
    cx, cy, w, h = pixels
    return [cx - w / 2, cy - h / 2, w, h]
