"""VisDrone labels: one text file per image, with an xywh box and four attributes on each line."""

import re

from focusops.data.annotations import ALL_CLASSES, AnnotationSet, CategoryIds
from focusops.data.formats.label_files import LabelFiles
from focusops.data.formats.text import parse_floats, parse_index
from focusops.errors import InputError

# The names of categories 1 to 10. Category 0 is an ignore region, and 11 is "others".
CLASS_NAMES = (
    "pedestrian", "people", "bicycle", "car", "van",
    "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
FIELD_NAMES = "x, y, w, h, score, category, truncation and occlusion"
# A spreadsheet that separates fields with semicolons may write 1200 as 1.200.
THOUSANDS_SEPARATOR_PATTERN = re.compile(r"\b[1-9]\.\d{3}(?=;)")


def read_visdrone(files: LabelFiles) -> AnnotationSet:
    """Read a data set in the VisDrone format.

    Args:
        files: The images and their label files.

    Returns:
        The samples and their classes. Categories 0 and 11, and rows with score 0, are marked as
        ignore regions.
    """
    samples = files.read_samples()
    for sample, location, line in files.iterate_rows(samples):
        if match := THOUSANDS_SEPARATOR_PATTERN.search(line):
            raise InputError(
                f"{location}: {match[0]} is ambiguous; write pixels without a thousands separator"
            )
        *box, score, category_field, _, _ = parse_floats(location, line, 8, FIELD_NAMES)
        category_id = parse_index(location, "the category", category_field, len(CLASS_NAMES) + 2)
        label = category_id - 1 if 1 <= category_id <= len(CLASS_NAMES) else ALL_CLASSES
        is_ignored = label == ALL_CLASSES or score == 0
        is_other = category_id == len(CLASS_NAMES) + 1
        sample.add_annotation(box, label, location, is_ignored, is_other=is_other)
    classes: CategoryIds = {name: label + 1 for label, name in enumerate(CLASS_NAMES)}
    return AnnotationSet(samples, classes, "visdrone", warnings=files.make_warnings())
