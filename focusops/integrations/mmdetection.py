"""Soft-NMS as the `nms` entry of an MMDetection `test_cfg`."""

import math
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from focusops._types import DEFAULT_SUPPRESSION, Kept, Suppression
from focusops.integrations._suppressor import Suppressor, run_nms, run_voting


def nms_cfg(
    score_threshold: float, suppression: Suppression = DEFAULT_SUPPRESSION
) -> dict[str, Any]:
    """Create the entries of `test_cfg.nms` that make mmcv's `batched_nms` call focusops.

    `test_cfg.nms.update(nms_cfg(...))` keeps the other entries, such as `iou_threshold`,
    `class_agnostic` and `max_num`.

    Args:
        score_threshold: The config's `score_thr`. It removes only boxes whose score was decayed,
            because MMDetection filters before it multiplies by factors such as FCOS's centerness.
        suppression: The NMS options. `"hard"` with `iou_threshold="auto"` uses the `iou_threshold`
            entry. Any other value overrides that entry, and logs that once.

    Returns:
        A dict with the keys `type` and `split_thr`.
    """
    # With `split_thr` or more boxes, mmcv would make one call per class.
    return {"type": _NmsOp(score_threshold, suppression), "split_thr": sys.maxsize}


class _NmsOp:
    """A callable with the interface of `mmcv.ops.nms`."""

    def __init__(self, score_threshold: float, suppression: Suppression) -> None:
        self.score_threshold = score_threshold
        self.suppressor = Suppressor(suppression, "nms.iou_threshold")

    def __call__(
        self,
        boxes: Tensor,
        scores: Tensor,
        iou_threshold: float | None = None,
        offset: int = 0,
        score_threshold: float = 0,
        max_num: int = -1,
        **unused_options: Any,
    ) -> tuple[Tensor, Tensor]:
        iou_threshold = unused_options.pop("iou_thr", iou_threshold)  # mmcv's deprecated name
        suppression = self._resolve_suppression(iou_threshold, unused_options)
        if score_threshold > 0:
            scores = scores.where(scores > score_threshold, -math.inf)
        padded_boxes = boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes
        kept = self._suppress(suppression, padded_boxes, scores, max_num if max_num > 0 else None)
        kept_boxes = boxes.index_select(0, kept.indices)
        if suppression.vote_threshold is not None:
            kept_boxes = _vote_for_caller(
                sys._getframe(1), suppression, boxes, scores, kept.indices
            )
        return torch.column_stack([kept_boxes, kept.scores]), kept.indices

    def _resolve_suppression(
        self, iou_threshold: float | None, unused_options: dict[str, Any]
    ) -> Suppression:
        suppressor = self.suppressor
        if unused_options:
            suppressor.warn_once(
                "options",
                f"the nms entries {unused_options} are overridden by the suppression.",
            )
        if suppressor.uses_framework_threshold and iou_threshold is None:
            suppressor.warn_once(
                "missing",
                (
                    "the nms config has no iou_threshold, so hard NMS uses "
                    f"{suppressor.suppression.get_iou_threshold()}. To keep the model's value, "
                    "call test_cfg.nms.update(nms_cfg(...)) instead of assigning test_cfg.nms."
                ),
            )
        return suppressor.resolve(iou_threshold)

    def _suppress(
        self, suppression: Suppression, boxes: Tensor, scores: Tensor, max_detections: int | None
    ) -> Kept:
        """Run NMS, with `self.score_threshold` applied to decayed scores only."""
        if self.suppressor.is_hard:
            return run_nms(suppression, boxes, scores, None, -math.inf, max_detections)
        threshold = self.score_threshold
        min_score = scores.min().item() if len(scores) else math.inf
        # The factor 0.999 keeps this below `min_score` in float32. A lower score was decayed, so
        # NMS may remove it early. `max` also replaces the NaN of a NaN score.
        pruning_threshold = max(0.0, 0.999 * min_score)
        if pruning_threshold >= threshold or max_detections is not None:
            kept = run_nms(suppression, boxes, scores, None, threshold, max_detections)
            if pruning_threshold >= threshold or len(kept.indices) == max_detections:
                return kept
        kept = run_nms(suppression, boxes, scores, None, pruning_threshold)
        is_valid = (kept.scores > threshold) | (kept.scores == scores[kept.indices])
        return Kept(kept.indices[is_valid][:max_detections], kept.scores[is_valid][:max_detections])


@torch.no_grad()
def _vote_for_caller(
    caller: FrameType, suppression: Suppression, boxes: Tensor, scores: Tensor, indices: Tensor
) -> Tensor:
    """Return the voted boxes, and write them into the input of `batched_nms` if it is the caller.

    `batched_nms` passes a copy of its boxes with class offsets and discards the returned boxes,
    and MMDetection's heads index their own boxes, so only an in-place update reaches the result.
    """
    if caller.f_code.co_name != "batched_nms":
        return run_voting(suppression, boxes, scores, None, indices)
    original_boxes, labels = caller.f_locals["boxes"], caller.f_locals["idxs"]
    if len(boxes) != len(original_boxes):
        raise ValueError(
            "vote_threshold requires the split_thr that nms_cfg sets, got "
            f"split_thr={caller.f_locals['split_thr']}"
        )
    is_class_agnostic = boxes is original_boxes
    voted_boxes = run_voting(
        suppression, original_boxes, scores, None if is_class_agnostic else labels, indices
    )
    original_boxes[indices] = voted_boxes.to(original_boxes.dtype)
    return voted_boxes
