"""The assignment of objects to anchors, and the box, objectness and class losses.

Note [Masked candidates]
The number of matches depends on the data, so selecting them would synchronize with a GPU. Instead,
every candidate (an object, an anchor size and a cell) is evaluated, and those that do not match
have weight 0. Shapes then depend only on the number of objects, which the host knows. The CPU has
no such cost, and evaluates only the matches.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from focusops._ops.box_iou import box_iou
from focusops._tensor_utils import to_xyxy
from focusops.models.head import ANCHORS_PER_CELL, AnchorGrid, concat_levels, decode_boxes
from focusops.models.ignore_mask import make_ignore_mask
from focusops.models.targets import GroundTruth
from focusops.models.transfer import copy_to_device

# Maps predicted and target xyxy boxes, both `[N, 4]`, to the `[N]` losses of the pairs.
BoxLoss = Callable[[Tensor, Tensor], Tensor]
LOSS_NAMES = "box", "objectness", "classes"
# An object matches an anchor size if neither side differs by this factor or more.
MAX_SIDE_RATIO = 4
# The weights are YOLOv5's, which are tuned for 3 levels, 80 classes and 640 x 640 pixels.
BOX_WEIGHT = 0.05
CLASS_WEIGHT = 0.5 / 80
# With a target of 0, this logit has a loss of exactly 0. It is finite in float16.
IGNORED_LOGIT = -1e4
# The objectness weight of each level, finest first, by the number of levels.
OBJECTNESS_WEIGHTS = {2: (4, 1), 3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}


def assign_anchors(
    boxes: Tensor, anchors: Tensor, strides: list[int], grid_sizes: list[tuple[int, ...]]
) -> tuple[Tensor, Tensor]:
    """List every object's candidate anchors, and mark those that match it.

    At each level, the candidates are the anchors of the cell that contains the object's center,
    and of the nearest horizontal and the nearest vertical neighbor of that cell.

    Args:
        boxes: `[N, 4]`, xyxy in the pixels of the network's input.
        anchors: `[levels, anchors per cell, 2]`, the anchor sizes.
        strides: The stride of each level.
        grid_sizes: The height and width of each level, in cells.

    Returns:
        The index of each candidate in the `AnchorGrid`, and whether it matches. Both are
        `[levels, 3 cells, anchors per cell, N]`. Every index is in range, even without a match.
    """
    device, anchors_per_cell = boxes.device, anchors.shape[1]
    first_cells = accumulate((height * width for height, width in grid_sizes[:-1]), initial=0)
    level_rows = [
        (2 * stride, first_cell, width, 0, 0, width - 1, height - 1)
        for stride, first_cell, (height, width) in zip(
            strides, first_cells, grid_sizes, strict=True
        )
    ]
    level_table = copy_to_device(torch.tensor(level_rows, device="cpu"), device)[:, None, None]
    double_strides, cell_offsets, widths, min_cells, max_cells = level_table.split(
        [1, 1, 1, 2, 2], dim=-1
    )

    ratios = (boxes[:, 2:] - boxes[:, :2]) / anchors[:, None, :, None]
    is_size_match = ((ratios < MAX_SIDE_RATIO) & (ratios > 1 / MAX_SIDE_RATIO)).all(dim=-1)

    centers = (boxes[:, :2] + boxes[:, 2:]) / double_strides  # [levels, 1, N, 2], in cells
    center_cells = centers.floor()
    directions = 1 - 2 * (centers - center_cells < 0.5)
    neighbor_steps = torch.eye(3, dtype=torch.int64, device=device)[:, None, 1:]  # none, x, y
    cells = center_cells.long() + directions * neighbor_steps  # [levels, 3, N, 2]
    clamped_cells = cells.clamp(min_cells, max_cells)
    is_inside = (clamped_cells == cells).all(dim=-1)
    columns, rows = clamped_cells.split(1, dim=-1)
    cell_indices = (cell_offsets + rows * widths + columns).transpose(2, 3)  # [levels, 3, 1, N]
    size_indices = torch.arange(anchors_per_cell, device=device)[:, None]
    return cell_indices * anchors_per_cell + size_indices, is_size_match & is_inside[:, :, None]


def compute_losses(
    levels: list[Tensor],
    grid: AnchorGrid,
    anchors: Tensor,
    strides: list[int],
    ground_truth: GroundTruth,
    box_loss: BoxLoss,
) -> dict[str, Tensor]:
    """Compute the training losses, with a fixed number of kernels and no synchronization.

    Args:
        levels: The output of `Head`.
        grid: The anchor grid of the network's input.
        anchors: `[levels, anchors per cell, 2]`, the anchor sizes.
        strides: The stride of each level.
        ground_truth: The objects of the batch. In its ignore regions, only the anchors that match
            an object have a loss.
        box_loss: The loss of each pair of a predicted and a target box.

    Returns:
        A weighted float32 scalar for each of `LOSS_NAMES`. If `ground_truth` is marked as invalid,
        they are NaN, but their gradients are those of the valid objects.
    """
    logits = concat_levels(levels)
    batch_size, anchor_count, channel_count = logits.shape
    class_count, device = channel_count - 5, logits.device
    grid_sizes = [tuple(level.shape[1:3]) for level in levels]
    anchor_indices, is_match = assign_anchors(ground_truth.boxes, anchors, strides, grid_sizes)
    # These weights turn a sum over all candidates into the sum of each level's mean.
    weights = is_match / is_match.sum(dim=(1, 2, 3), keepdim=True).clamp(min=1)
    object_indices = torch.arange(len(ground_truth.boxes), device=device).expand_as(is_match)
    anchor_indices, object_indices, weights, is_match = (
        tensor[is_match] if _can_select_matches(logits) else tensor.flatten()
        for tensor in (anchor_indices, object_indices, weights, is_match)
    )

    flat_indices = ground_truth.image_indices[object_indices] * anchor_count + anchor_indices
    # A masked candidate gets zero logits and its own box as the target. Its loss is then finite
    # for any `box_loss`, and no gradient reaches the network. See Note [Masked candidates].
    candidate_logits = logits.flatten(0, 1).index_select(0, flat_indices).float()
    box_logits, _, class_logits = candidate_logits.where(is_match[:, None], 0).split(
        [4, 1, class_count], dim=1
    )
    candidate_grid = AnchorGrid(*(table[anchor_indices] for table in grid))
    boxes = to_xyxy(decode_boxes(box_logits.sigmoid(), candidate_grid, anchors), "cxcywh")
    target_boxes = ground_truth.boxes[object_indices].where(is_match[:, None], boxes.detach())

    pair_losses = box_loss(boxes, target_boxes)
    if pair_losses.shape != weights.shape:
        raise ValueError(
            f"box_loss must return one loss per pair of boxes, with shape {list(weights.shape)}, "
            f"got {list(pair_losses.shape)}"
        )
    ious = box_iou(boxes.detach(), target_boxes.detach(), aligned=True) * is_match
    objectness_targets = ious.new_zeros(batch_size * anchor_count)
    objectness_targets.scatter_reduce_(0, flat_indices, ious, "amax")
    objectness_logits = logits[..., 4]
    if (regions := ground_truth.ignore_regions) is not None:
        is_ignored = make_ignore_mask(
            regions.boxes, regions.image_indices, batch_size, strides, grid_sizes
        )
        match_counts = torch.zeros_like(objectness_targets)
        match_counts.index_add_(0, flat_indices, is_match.to(match_counts.dtype))
        is_ignored &= match_counts.view_as(is_ignored) == 0
        objectness_logits = objectness_logits.masked_fill(is_ignored, IGNORED_LOGIT)
    losses = (
        (pair_losses * weights).sum() * BOX_WEIGHT,
        _compute_objectness_loss(objectness_logits, objectness_targets, strides, grid_sizes),
        _compute_class_loss(class_logits, ground_truth.labels[object_indices], weights),
    )
    level_scale = 3 / len(levels)
    offset = (
        0 if ground_truth.is_valid is None else torch.where(ground_truth.is_valid, 0, torch.nan)
    )
    return {
        name: loss * level_scale + offset for name, loss in zip(LOSS_NAMES, losses, strict=True)
    }


def _can_select_matches(logits: Tensor) -> bool:
    return logits.is_cpu  # See Note [Masked candidates].


def _compute_objectness_loss(
    logits: Tensor, targets: Tensor, strides: list[int], grid_sizes: list[tuple[int, ...]]
) -> Tensor:
    """Sum each level's mean loss over the `[B, A]` `logits`, scaled by the input's area."""
    anchor_weights = [
        targets.new_full(
            (height * width * ANCHORS_PER_CELL,),
            level_weight * (stride / 640) ** 2 / (len(logits) * ANCHORS_PER_CELL),
        )
        for level_weight, stride, (height, width) in zip(
            OBJECTNESS_WEIGHTS[len(strides)], strides, grid_sizes, strict=True
        )
    ]
    return functional.binary_cross_entropy_with_logits(
        logits.float(), targets.view_as(logits), torch.cat(anchor_weights), reduction="sum"
    )


def _compute_class_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    class_count = logits.shape[1]
    if class_count == 1:  # The objectness already scores the only class.
        return logits.new_zeros(())
    targets = (labels[:, None] == torch.arange(class_count, device=labels.device)).float()
    return CLASS_WEIGHT * functional.binary_cross_entropy_with_logits(
        logits, targets, weights[:, None], reduction="sum"
    )
