"""Rasterization of ignore regions onto the anchors, without host synchronization."""

import torch
from torch import Tensor

from focusops.models.head import ANCHORS_PER_CELL


def make_ignore_mask(
    boxes: Tensor,
    image_indices: Tensor,
    batch_size: int,
    strides: list[int],
    grid_sizes: list[tuple[int, ...]],
) -> Tensor:
    """Mark the anchors of every cell that overlaps an ignore region.

    Each region adds 1 and -1 at its corners, and two prefix sums then count the regions that cover
    each cell. So the number of kernels does not depend on the number of regions.

    Args:
        boxes: `[M, 4]`, finite xyxy regions in the pixels of the network's input.
        image_indices: `[M]`, the image of each region.
        batch_size: The number of images, B.
        strides: The stride of each level.
        grid_sizes: The height and width of each level, in cells.

    Returns:
        `[B, A]` booleans, in `AnchorGrid` order.
    """
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1).int()
    corner_values = torch.stack([has_area, -has_area, -has_area, has_area], dim=1).flatten()
    masks = []
    for stride, (height, width) in zip(strides, grid_sizes, strict=True):
        cells = boxes / stride
        edges = torch.cat([cells[:, :2].floor(), cells[:, 2:].ceil()], dim=1)
        columns = edges[:, 0::2].clamp(0, width).long()
        rows = edges[:, 1::2].clamp(0, height).long() + image_indices[:, None] * (height + 1)
        corner_indices = rows[:, :, None] * (width + 1) + columns[:, None, :]
        differences = corner_values.new_zeros(batch_size, height + 1, width + 1)
        differences.view(-1).index_add_(0, corner_indices.flatten(), corner_values)
        masks.append((differences[:, :-1, :-1].cumsum(1).cumsum(2) > 0).flatten(1))
    return torch.cat(masks, dim=1)[:, :, None].expand(-1, -1, ANCHORS_PER_CELL).flatten(1)
