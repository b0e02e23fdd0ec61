"""The rule by which VisDrone's evaluation toolkit drops boxes in ignore regions."""

import numpy as np

# A box is dropped if at least this fraction of it lies in the union of the regions.
MIN_IGNORED_FRACTION = 0.5


def find_ignored_boxes(
    boxes: np.ndarray, regions: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray:
    """Test which boxes lie at least half inside the union of an image's ignore regions.

    The toolkit rounds every value to an integer of at least 1, and uses 1-based, inclusive pixel
    ranges. Each region therefore extends one more pixel to the left and the top.

    Args:
        boxes: `[N, 4]`, xywh: objects or detections.
        regions: `[R, 4]`, xywh.
        image_size: The (width, height) of the image. Pixels outside it are not ignored.

    Returns:
        `[N]` bools, which are True for the boxes to drop.
    """
    # MATLAB rounds halves up, where `np.round` would round them to even.
    boxes, regions = (np.maximum(np.floor(values + 0.5), 1) for values in (boxes, regions))
    region_starts = np.minimum(regions[:, :2] - 1, image_size)
    region_ends = np.minimum(regions[:, :2] + regions[:, 2:], image_size)
    # The regions' edges divide the image into cells, each wholly inside or outside the union.
    overlaps, memberships = [], []
    for axis in (0, 1):
        edges = np.union1d(region_starts[:, axis], region_ends[:, axis])
        starts, lengths = boxes[:, axis, None], boxes[:, axis + 2, None]
        overlaps.append(np.diff(edges.clip(starts, starts + lengths)))  # [N, cells]
        memberships.append(  # [R, cells]
            (region_starts[:, axis, None] <= edges[:-1]) & (edges[1:] <= region_ends[:, axis, None])
        )
    is_in_union = memberships[0].T @ memberships[1]  # [x cells, y cells]
    ignored_areas = ((overlaps[0] @ is_in_union) * overlaps[1]).sum(axis=1)
    return ignored_areas >= MIN_IGNORED_FRACTION * boxes[:, 2] * boxes[:, 3]
