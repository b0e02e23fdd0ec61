"""Anchor sizes fitted to a data set."""

import torch
from torch import Tensor

from focusops.data.annotations import Sample
from focusops.models.loss import MAX_SIDE_RATIO

MIN_BOXES_PER_ANCHOR = 5
MIN_ANCHOR_SIDE = 2
KMEANS_ITERATION_COUNT = 50
# Pretrained anchors are kept if they match at least this fraction of the boxes, as in YOLOv5.
MIN_ANCHOR_RECALL = 0.98


def fit_anchors(samples: list[Sample], image_size: int, default_anchors: Tensor) -> Tensor:
    """Cluster the box sizes with k-means, in log space because anchors are assigned by ratio.

    Args:
        samples: The training images.
        image_size: The length to which each image's longer side is scaled.
        default_anchors: `[levels, anchors per cell, 2]`. Returned if there are too few boxes.

    Returns:
        Widths and heights, shaped like `default_anchors`, in ascending order of area.
    """
    log_sizes = _get_box_sizes(samples, image_size).log()
    anchor_count = default_anchors.numel() // 2
    if len(log_sizes) < MIN_BOXES_PER_ANCHOR * anchor_count:
        return default_anchors
    # The initial centroids are evenly spaced quantiles of the area, so the result needs no seed.
    ranks = ((torch.arange(anchor_count) + 0.5) * len(log_sizes) / anchor_count).long()
    centroids = log_sizes[log_sizes.sum(1).argsort(stable=True)[ranks]]
    for _ in range(KMEANS_ITERATION_COUNT):
        cluster_indices = torch.cdist(log_sizes, centroids).argmin(1)
        centroids = centroids.scatter_reduce(
            0, cluster_indices[:, None].expand(-1, 2), log_sizes, "mean", include_self=False
        )
    return centroids[centroids.sum(1).argsort()].exp().view_as(default_anchors)


def compute_anchor_recall(samples: list[Sample], image_size: int, anchors: Tensor) -> float:
    """Return the fraction of the boxes of `samples` that match one of `anchors` at `image_size`."""
    ratios = _get_box_sizes(samples, image_size)[:, None] / anchors.view(-1, 2)
    is_match = (ratios.maximum(1 / ratios) < MAX_SIDE_RATIO).all(dim=2)
    return is_match.any(dim=1).float().mean().item()


def _get_box_sizes(samples: list[Sample], image_size: int) -> Tensor:
    rows = [
        [coordinate * image_size / max(sample.image_size) for coordinate in annotation.box]
        for sample in samples
        for annotation in sample.get_objects()
    ]
    boxes = torch.tensor(rows).view(-1, 4)
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=MIN_ANCHOR_SIDE)
