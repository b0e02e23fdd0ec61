"""pycocotools as the oracle for average precision."""

import contextlib
import io

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def score_with_pycocotools(label_path, results, max_detections=1000):
    """Return [AP, AP50, AP small], and the AP by class name, of a results file or list."""
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(str(label_path))
        detections = labels.loadRes(results if isinstance(results, list) else str(results))
        evaluator = COCOeval(labels, detections, "bbox")
        evaluator.params.maxDets = [max_detections]
        evaluator.evaluate()
        evaluator.accumulate()
    precisions = evaluator.eval["precision"][..., 0]
    selections = precisions[..., 0], precisions[0, ..., 0], precisions[..., 1]
    ap_by_name = {
        labels.cats[category_id]["name"]: precisions[:, :, index, 0].mean()
        for index, category_id in enumerate(evaluator.params.catIds)
    }
    return [values[values >= 0].mean() for values in selections], ap_by_name
