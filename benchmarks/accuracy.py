"""Compute the COCO AP of each NMS method, and its precision and recall at score threshold 0.25."""

import argparse
import contextlib
import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from common.inputs import NmsInputs, list_npz_files, load_inputs
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import focusops

MAX_DETECTIONS = 300

# Takes the candidates of an image and a score threshold, and returns the detections.
type Method = Callable[[NmsInputs, float], NmsInputs]


def make_method(nms: Callable[..., focusops.Kept], vote: bool = False, **options: object) -> Method:
    """Return a method that calls `nms` with `options`, followed by box voting if `vote` is set."""

    def select_detections(image: NmsInputs, score_threshold: float) -> NmsInputs:
        kept = nms(
            *image, score_threshold=score_threshold, max_detections=MAX_DETECTIONS, **options
        )
        boxes = image.boxes[kept.indices]
        if vote:
            boxes = focusops.vote_boxes(image.boxes, image.scores, kept.indices, image.labels)
        return NmsInputs(boxes, kept.scores, image.labels[kept.indices])

    return select_detections


make_hard_method = partial(make_method, focusops.soft_nms, method="hard")
METHODS: dict[str, Method] = {
    "hard 0.5": make_hard_method(iou_threshold=0.5),
    "hard 0.6": make_hard_method(iou_threshold=0.6),
    "linear Soft-NMS": make_method(focusops.soft_nms, method="linear"),
    "classic Soft-NMS": make_method(focusops.soft_nms),
    "siou_soft_nms": make_method(focusops.siou_soft_nms),
    "siou_soft_nms, voted": make_method(focusops.siou_soft_nms, vote=True),
}


def to_coco_rows(detections: NmsInputs, image_id: int, image_size: np.ndarray) -> np.ndarray:
    """Return rows of image id, clipped xywh box, score and label, as `COCO.loadRes` takes them."""
    boxes = detections.boxes.astype(np.float64).clip(0, np.tile(image_size, 2))
    boxes[:, 2:] -= boxes[:, :2]
    image_ids = np.full(len(boxes), image_id)
    return np.column_stack([image_ids, boxes, detections.scores, detections.labels])


def evaluate_rows(ground_truth: COCO, rows: np.ndarray, image_ids: list[int]) -> COCOeval:
    """Match the detections in `rows` with `ground_truth`, over all object sizes."""
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(rows) if len(rows) else COCO(), "bbox")
    evaluator.params.imgIds = image_ids
    evaluator.params.maxDets = [MAX_DETECTIONS]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def compute_average_precisions(evaluator: COCOeval) -> dict[str, float]:
    """Return AP over IoU 0.5 to 0.95, and AP at IoU 0.5."""
    curves = evaluator.eval["precision"]
    return {"AP": curves[curves >= 0].mean(), "AP50": curves[0][curves[0] >= 0].mean()}


def compute_precision_and_recall(evaluator: COCOeval) -> dict[str, float]:
    """Return the precision and recall at IoU 0.5, pooled over all labels."""
    true_positive_count = detection_count = object_count = 0
    for matches in filter(None, evaluator.evalImgs):
        is_counted = ~matches["dtIgnore"][0]
        true_positive_count += (matches["dtMatches"][0][is_counted] > 0).sum()
        detection_count += is_counted.sum()
        object_count += (matches["gtIgnore"] == 0).sum()
    return {
        "precision": true_positive_count / max(detection_count, 1),
        "recall": true_positive_count / max(object_count, 1),
    }


def compute_metrics(file: Path, method: Method) -> dict[str, float]:
    """Return the metrics of `method` on the candidates in `file`."""
    images = load_inputs(file)
    with np.load(file) as arrays:
        image_ids, image_sizes = arrays["image_ids"].tolist(), arrays["image_sizes"]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints progress messages.
        ground_truth = COCO(file.with_suffix(".gt.json"))

        def evaluate_method(score_threshold: float) -> COCOeval:
            rows = [
                to_coco_rows(method(image, score_threshold), image_id, image_size)
                for image, image_id, image_size in zip(images, image_ids, image_sizes, strict=True)
            ]
            return evaluate_rows(ground_truth, np.concatenate(rows), image_ids)

        average_precisions = compute_average_precisions(evaluate_method(0.001))
        return average_precisions | compute_precision_and_recall(evaluate_method(0.25))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="NAME.npz with NAME.gt.json in the same directory, or a directory of such pairs",
    )
    parser.add_argument("--json", type=Path, help="output path of the results as JSON")
    options = parser.parse_args()
    files = list_npz_files(options.data)
    for file in files:
        if not file.with_suffix(".gt.json").exists():
            parser.error(f"{file} has no ground truth: {file.with_suffix('.gt.json')} is missing")

    results: dict[str, dict[str, dict[str, float]]] = {}
    for file in files:
        print(f"{file.stem:30}{'AP':>8}{'AP50':>8}{'P@0.25':>8}{'R@0.25':>8}")
        for name, method in METHODS.items():
            metrics = compute_metrics(file, method)
            results.setdefault(file.stem, {})[name] = metrics
            columns = "".join(f"{100 * value:8.2f}" for value in metrics.values())
            print(f"  {name:28}{columns}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
