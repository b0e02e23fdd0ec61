"""The description of a data set that `train`, `eval` and `inspect` print."""

import sys
from collections import Counter
from typing import Any

from focusops.data.annotations import AnnotationSet, Sample
from focusops.data.files import describe_paths

_FORMAT_TITLES = {
    "coco": "COCO",
    "yolo": "YOLO",
    "visdrone": "VisDrone",
    "wider_face": "WIDER FACE",
}
# Rounding in a label file moves a box by less than this many pixels.
_CLIPPING_TOLERANCE = 1


def summarize_dataset(dataset: AnnotationSet) -> dict[str, Any]:
    """Return the format, split, counts and warnings of `dataset`, for `inspect --json`."""
    samples = dataset.samples
    object_counts = Counter(x.label for sample in samples for x in sample.get_objects())
    return {
        "format": dataset.format,
        "split": dataset.split,
        "image_count": len(samples),
        "object_count": object_counts.total(),
        "ignored_count": sum(x.is_ignored for sample in samples for x in sample.annotations),
        "classes": {name: object_counts[label] for label, name in enumerate(dataset.classes)},
        "warnings": dataset.warnings + _describe_altered_boxes(samples),
    }


def print_summary(dataset: AnnotationSet, role: str = "") -> None:
    """Print one line with the format, split and counts of `dataset`, and its warnings to stderr.

    Args:
        dataset: A result of `read_dataset`.
        role: Starts the line, such as "Training".
    """
    summary = summarize_dataset(dataset)
    split = f"{dataset.split} split" if dataset.split else "no splits"
    print(
        f"{role + ' set ' if role else ''}{dataset.source}: {_FORMAT_TITLES[dataset.format]} "
        f"format, {split}, {summary['image_count']} images, {summary['object_count']} objects, "
        f"{len(dataset.classes)} classes, {summary['ignored_count']} ignore regions",
        flush=True,
    )
    print_warnings(summary["warnings"])


def print_warnings(warnings: list[str]) -> None:
    """Print each of `warnings` on a line of stderr."""
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr, flush=True)


def _describe_altered_boxes(samples: list[Sample]) -> list[str]:
    descriptions = {
        "have no area inside their image, and are not trained on": [
            len(sample.empty_annotations) for sample in samples
        ],
        "extend past their image, and are clipped for training": list(
            map(_count_clipped_boxes, samples)
        ),
    }
    return [
        f"{sum(counts)} boxes {description}: in "
        + describe_paths([x.image_path for x, count in zip(samples, counts, strict=True) if count])
        for description, counts in descriptions.items()
        if any(counts)
    ]


def _count_clipped_boxes(sample: Sample) -> int:
    width, height = sample.image_size
    boxes = filter(None, (annotation.xywh for annotation in sample.annotations))
    return sum(
        max(-x, -y, x + w - width, y + h - height) > _CLIPPING_TOLERANCE for x, y, w, h in boxes
    )
