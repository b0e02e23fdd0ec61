"""Soft-NMS in torchvision's R-CNN, RetinaNet, FCOS and SSD models."""

import math
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from focusops._types import DEFAULT_SUPPRESSION, Suppression
from focusops.integrations._patch import Patch
from focusops.integrations._suppressor import Suppressor, run_nms, run_voting


def enable(model: nn.Module, suppression: Suppression = DEFAULT_SUPPRESSION) -> Patch:
    """Replace the final NMS of one torchvision detector. Region proposals keep hard NMS.

    The model's `score_thresh` and `detections_per_img` still apply. Copies and pickles of the
    patched model keep `suppression`.

    Args:
        model: A torchvision detector, or a module that contains detectors.
        suppression: The NMS options. `"hard"` with `iou_threshold="auto"` uses the model's
            `nms_thresh`. Any other value overrides `nms_thresh`, and logs that once.

    Returns:
        The patch. Call its `remove()`, or use it as a context manager.
    """
    suppressor = Suppressor(suppression, "nms_thresh")
    detectors = [module for module in model.modules() if _calls_batched_nms(module)]
    if not detectors:
        raise TypeError(
            "model must contain one of torchvision's detectors, with an unmodified "
            f"postprocess_detections method, got {type(model).__name__}"
        )
    patch = Patch()
    for detector in detectors:
        patch.replace(detector, "postprocess_detections", _Postprocess(detector, suppressor))
    return patch


def _calls_batched_nms(module: nn.Module) -> bool:
    method = getattr(type(module), "postprocess_detections", None)
    return (
        isinstance(method, FunctionType)
        and "batched_nms" in method.__code__.co_names
        and "box_ops" in method.__globals__
    )


class _Postprocess:
    """Runs `postprocess_detections` of `owner` with `box_ops.batched_nms` replaced.

    Unlike a closure, an instance is copied and pickled with the model.
    """

    def __init__(self, owner: Any, suppressor: Suppressor) -> None:
        self.owner, self.suppressor = owner, suppressor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = type(self.owner).postprocess_detections
        box_ops = vars(method.__globals__["box_ops"]) | {"batched_nms": self._run_batched_nms}
        namespace = method.__globals__ | {"box_ops": SimpleNamespace(**box_ops)}
        return FunctionType(method.__code__, namespace)(self.owner, *args, **kwargs)

    def _run_batched_nms(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float
    ) -> Tensor:
        suppression = self.suppressor.resolve(iou_threshold)
        # The caller has applied `score_thresh`, so only decayed scores need it again.
        score_threshold = -math.inf if self.suppressor.is_hard else max(self.owner.score_thresh, 0)
        kept = run_nms(
            suppression, boxes, scores, labels, score_threshold, self.owner.detections_per_img
        )
        # The caller indexes its own `boxes` and `scores` with the result, so update them in place.
        with torch.no_grad():
            voted_boxes = run_voting(suppression, boxes, scores, labels, kept.indices)
            if voted_boxes is not None:
                boxes[kept.indices] = voted_boxes.to(boxes.dtype)
            scores[kept.indices] = kept.scores.to(scores.dtype)
        return kept.indices
