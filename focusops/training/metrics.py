"""COCO-style average precision."""

from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from focusops.data.annotations import ALL_CLASSES, Annotation, AnnotationSet
from focusops.data.formats.coco_results import (
    Records,
    Results,
    add_annotation_fields,
    get_image_ids,
)
from focusops.training.ignore_regions import find_ignored_boxes

METRIC_NAMES = "AP", "AP50", "AP small"
# Maps the name of a metric to its value, or to None if the data set has no such objects.
Metrics = dict[str, float | None]


class Report(NamedTuple):
    """The scores of one set of detections.

    Attributes:
        metrics: Each of `METRIC_NAMES`, averaged over the classes.
        metrics_by_class: For each class that has objects, `METRIC_NAMES`, "precision" and "recall".
        object_counts: The number of objects that count, for each of those classes.
    """

    metrics: Metrics
    metrics_by_class: dict[str, Metrics]
    object_counts: dict[str, int]


def score_results(dataset: AnnotationSet, results: Results, max_detections: int) -> Report:
    """Score detections against a data set's annotations.

    Args:
        dataset: The ground truth.
        results: Detections with the sample indices and labels of `dataset`.
        max_detections: How many detections count, per image and class.

    Returns:
        AP over IoU thresholds 0.5 to 0.95, AP at 0.5, and AP on objects of up to 32 x 32 pixels.
        Precision and recall are those of each class's highest F1 at IoU 0.5.
    """
    annotations = [[*sample.annotations, *sample.empty_annotations] for sample in dataset.samples]
    if dataset.format == "visdrone":
        annotations, results = _apply_visdrone_rules(dataset, annotations, results)
    labels, image_ranks = range(len(dataset.classes)), _rank_images(dataset)
    ground_truth = [
        {
            "image_id": image_rank,
            "category_id": label,
            "bbox": list(annotation.xywh or ()),
            "area": annotation.area,
            # pycocotools replaces the `ignore` flag of a COCO file with `iscrowd`.
            "iscrowd": int(
                annotation.is_crowd if dataset.format == "coco" else annotation.is_ignored
            ),
        }
        for image_rank, image_annotations in zip(image_ranks, annotations, strict=True)
        for annotation in image_annotations
        for label in (labels if annotation.label == ALL_CLASSES else [annotation.label])
    ]

    def make_coco_index(records: Records) -> COCO:
        return COCO(
            {
                "images": [{"id": image_rank} for image_rank in image_ranks],
                "categories": [{"id": label} for label in labels],
                "annotations": add_annotation_fields(records),
            }
        )

    evaluator = COCOeval_faster(
        make_coco_index(ground_truth),
        make_coco_index(results.to_records(image_ranks, labels)),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluator.params.maxDets = [max_detections]
    evaluator.params.areaRng = evaluator.params.areaRng[:2]  # "all" and "small"
    evaluator.evaluate()
    evaluator.accumulate()
    # [IoU threshold, recall, class, area range], with -1 where there is no ground truth.
    precisions = evaluator.eval["precision"][..., 0]

    report = Report(_average_precisions(precisions), {}, {})
    object_labels = [record["category_id"] for record in ground_truth if not record["iscrowd"]]
    for label, name in enumerate(dataset.classes):
        if object_count := object_labels.count(label):
            curve = precisions[0, :, label, 0]
            best_point = _find_highest_f1(curve, evaluator.params.recThrs, object_count)
            report.metrics_by_class[name] = (
                _average_precisions(precisions[:, :, label]) | best_point
            )
            report.object_counts[name] = object_count
    return report


def _rank_images(dataset: AnnotationSet) -> list[int]:
    """Number the samples in id order, by which pycocotools breaks ties between equal scores."""
    return np.argsort(np.argsort(get_image_ids(dataset), kind="stable")).tolist()


def _apply_visdrone_rules(
    dataset: AnnotationSet, annotations: list[list[Annotation]], results: Results
) -> tuple[list[list[Annotation]], Results]:
    """Drop the objects and detections in ignore regions, the regions, and the category "others"."""
    is_dropped, kept_annotations = np.zeros(len(results.scores), dtype=bool), []
    results = Results.concatenate([results])
    offsets = np.searchsorted(results.image_indices, np.arange(len(annotations) + 1))
    for index, sample in enumerate(dataset.samples):
        objects = [item for item in annotations[index] if item.label != ALL_CLASSES]
        regions = np.array(
            [x.xywh for x in annotations[index] if x.label == ALL_CLASSES and not x.is_other]
        )
        if len(regions):
            rows = slice(*offsets[index : index + 2])
            is_dropped[rows] = find_ignored_boxes(results.boxes[rows], regions, sample.image_size)
            boxes = np.array([item.xywh for item in objects]).reshape(-1, 4)
            is_ignored = find_ignored_boxes(boxes, regions, sample.image_size)
            objects = [objects[row] for row in np.flatnonzero(~is_ignored)]
        kept_annotations.append(objects)
    return kept_annotations, results.select(~is_dropped)


def _average_precisions(precisions: np.ndarray) -> Metrics:
    """Reduce `[IoU threshold, ..., area range]` precisions to each of `METRIC_NAMES`."""
    selections = precisions[..., 0], precisions[0, ..., 0], precisions[..., 1]
    return {
        name: float(values[values >= 0].mean()) if (values >= 0).any() else None
        for name, values in zip(METRIC_NAMES, selections, strict=True)
    }


def _find_highest_f1(
    precisions: np.ndarray, recall_thresholds: np.ndarray, object_count: int
) -> Metrics:
    """Return the precision and recall at the best point of one interpolated curve."""
    # Each threshold stands for the first recall that reaches it, a multiple of 1 / object_count.
    recalls = np.arange(object_count + 1) / object_count
    recalls = recalls[np.searchsorted(recalls, recall_thresholds)]
    half_f1 = precisions * recalls / np.maximum(precisions + recalls, np.finfo(float).tiny)
    best_index = half_f1.argmax()
    return {"precision": float(precisions[best_index]), "recall": float(recalls[best_index])}
