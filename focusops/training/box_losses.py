"""The box regression losses of `focusops train`.

torchvision's GIoU and CIoU losses index with a mask, which synchronizes with a GPU. These give the
same values without it.
"""

import math

import torch
from torch import Tensor

from focusops._ops.box_iou import siou_loss
from focusops.models.loss import BoxLoss

EPSILON = 1e-7


def giou_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Compute the generalized IoU loss (Rezatofighi et al., 2019).

    Args:
        boxes: `[N, 4]` predicted xyxy boxes.
        target_boxes: `[N, 4]` xyxy boxes.

    Returns:
        `[N]`: 1 - IoU, plus the fraction of the enclosing box that neither box covers.
    """
    iou, union, hull_size = _compute_overlap(boxes, target_boxes)
    hull_area = _get_area(hull_size)
    return 1 - iou + (hull_area - union) / (hull_area + EPSILON)


def ciou_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Compute the complete IoU loss (Zheng et al., 2020).

    Args:
        boxes: `[N, 4]` predicted xyxy boxes.
        target_boxes: `[N, 4]` xyxy boxes.

    Returns:
        `[N]`: 1 - IoU, plus penalties on the distance of the centers and on the aspect ratios.
    """
    iou, _, hull_size = _compute_overlap(boxes, target_boxes)
    corner_offsets = boxes - target_boxes
    center_offsets = (corner_offsets[:, :2] + corner_offsets[:, 2:]) / 2
    distance_penalty = center_offsets.square().sum(1) / (hull_size.square().sum(1) + EPSILON)
    angle, target_angle = (torch.atan2(*_get_size(x).unbind(1)) for x in (boxes, target_boxes))
    aspect_penalty = (2 / math.pi * (angle - target_angle)).square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + EPSILON)).detach()
    return 1 - iou + distance_penalty + aspect_weight * aspect_penalty


def _compute_overlap(boxes: Tensor, target_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pair's IoU, the area of its union, and the size of its enclosing box."""
    low, high = torch.minimum(boxes, target_boxes), torch.maximum(boxes, target_boxes)
    intersection = _get_area((low[:, 2:] - high[:, :2]).relu())
    union = _get_area(_get_size(boxes)) + _get_area(_get_size(target_boxes)) - intersection
    return intersection / (union + EPSILON), union, high[:, 2:] - low[:, :2]


def _get_size(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]


def _get_area(sizes: Tensor) -> Tensor:
    width, height = sizes.unbind(1)  # The backward pass of `prod` would synchronize.
    return width * height


BOX_LOSSES: dict[str, BoxLoss] = {"siou": siou_loss, "giou": giou_loss, "ciou": ciou_loss}
