"""A replacement for YOLOv5's `non_max_suppression`. Import it instead of the original."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from focusops._types import DEFAULT_SUPPRESSION, Suppression
from focusops.integrations._suppressor import Suppressor
from focusops.integrations._yolo import postprocess_to_yolo_format


def non_max_suppression(
    prediction: Tensor | Sequence[Tensor],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Iterable[int] | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int = 300,
    nm: int = 0,
    *,
    suppression: Suppression = DEFAULT_SUPPRESSION,
) -> list[Tensor]:
    """Filter and suppress the output of a YOLOv5 model, with the signature of YOLOv5's function.

    Args:
        prediction: `[B, N, 5 + classes + nm]`, or a sequence that starts with that tensor.
        conf_thres: The score threshold, before and after decay.
        iou_thres: The IoU threshold if `suppression` is `"hard"` with `iou_threshold="auto"`.
            Any other `suppression` overrides it, and logs that once.
        classes: Keep only these labels.
        agnostic: Boxes of different classes also suppress each other.
        multi_label: Every class of an anchor is a candidate, not only the highest-scoring one.
        labels: For each image, ground-truth rows of class, cx, cy, w and h, added with score 1.
        max_det: The maximum number of detections per image.
        nm: The number of mask coefficients.
        suppression: The NMS options. The default is SIoU Soft-NMS.

    Returns:
        For each image, `[K, 6 + nm]` rows of xyxy box, decayed score, class and mask coefficients.
    """
    prediction = prediction if isinstance(prediction, Tensor) else prediction[0]
    num_classes = prediction.shape[-1] - 5 - nm
    if len(labels):
        device = prediction.device
        anchors = [_labels_to_predictions(rows.to(device), num_classes + nm) for rows in labels]
        prediction = torch.cat([prediction, pad_sequence(anchors, batch_first=True)], 1)
    rows, _ = postprocess_to_yolo_format(
        prediction,
        _get_suppressor(suppression).resolve(iou_thres),
        max_det,
        layout="yolov5",
        num_classes=num_classes,
        num_extra=nm,
        score_threshold=conf_thres,
        multi_label=multi_label,
        classes=classes,
        agnostic=agnostic,
    )
    return rows


@lru_cache
def _get_suppressor(suppression: Suppression) -> Suppressor:
    """Return one `Suppressor` per `suppression`, so that its warning is not logged per call."""
    return Suppressor(suppression, "iou_thres")


def _labels_to_predictions(rows: Tensor, channel_count: int) -> Tensor:
    """Convert ground-truth `rows` to anchors with objectness 1 and `channel_count` scores."""
    scores = functional.one_hot(rows[:, 0].long(), channel_count)
    return torch.column_stack([rows[:, 1:5], rows.new_ones(len(rows)), scores])
