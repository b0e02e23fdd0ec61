"""Random NMS inputs, and Hypothesis strategies for them."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from focusops._types import METHODS, METRICS


class NmsInputs(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor
    labels: torch.Tensor | None

    def to(self, device):
        return NmsInputs(*(None if tensor is None else tensor.to(device) for tensor in self))


def make_clustered_boxes(count, *, seed=0, boxes_per_object=8, label_count=3, dtype=torch.float32):
    """Return `count` xyxy boxes that overlap in clusters, with scores and labels."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(*shape):
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    object_count = count // boxes_per_object + 1
    object_indices = (sample_uniform(count) * object_count).long()
    object_sizes = 4 * 16 ** sample_uniform(object_count, 1)
    sizes = object_sizes[object_indices] * (0.8 + 0.4 * sample_uniform(count, 2))
    object_corners = sample_uniform(object_count, 2) * 40 * object_count**0.5
    corners = object_corners[object_indices] + 0.3 * sizes * sample_uniform(count, 2)
    boxes = torch.cat([corners, corners + sizes], dim=1)
    scores = sample_uniform(count) ** 2
    labels = (sample_uniform(count) * label_count).long()
    return NmsInputs(boxes.to(dtype), scores.to(dtype), labels)


def load_real_images(request, image_count):
    """Yield the first `image_count` images of each file in the `--candidates` directory."""
    files = sorted(request.config.getoption("--candidates").glob("*.npz"))
    assert files
    for file in files:
        with np.load(file) as arrays:
            offsets = arrays["offsets"][: image_count + 1]
            columns = [torch.tensor(arrays[name]) for name in NmsInputs._fields]
        for start, end in pairwise(offsets):
            yield NmsInputs(*(column[start:end] for column in columns))


def stack_inputs(images):
    return NmsInputs(*(torch.stack(tensors) for tensors in zip(*images, strict=True)))


def make_strided(tensor):
    """Return a copy of `tensor` in which no dimension has stride 1."""
    reversed_dims = list(range(tensor.ndim))[::-1]
    return torch.stack([tensor.permute(reversed_dims)] * 2, dim=-1)[..., 0].permute(reversed_dims)


@st.composite
def nms_inputs(draw, max_count=400):
    count = draw(st.integers(0, 40) | st.integers(0, max_count))
    boxes, scores, labels = make_clustered_boxes(
        count,
        seed=draw(st.integers(0, 2**16)),
        boxes_per_object=draw(st.sampled_from([1, 8, 100])),
        label_count=draw(st.sampled_from([1, 3, 50])),
        dtype=draw(st.sampled_from([torch.float32, torch.float64])),
    )
    # Rounding produces equal boxes, zero areas, and similarities equal to `iou_threshold`.
    if draw(st.booleans()):
        boxes = (boxes / 8).round()
    if draw(st.booleans()):
        scores = (scores * 8).round() / 8
    rows = st.lists(st.integers(0, count - 1), max_size=4) if count else st.just([])
    special_values = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -1.0, 1e6])
    for row in draw(rows):
        boxes[row] = boxes[row, [2, 1, 0, 3]]
    for row in draw(rows):
        boxes[row, draw(st.integers(0, 3))] = draw(special_values)
    for row in draw(rows):
        scores[row] = draw(special_values)
    labels = draw(st.sampled_from([None, labels, (labels - 1) * 2**56, labels.float() - 2]))
    tensors = boxes, scores, labels
    if draw(st.booleans()):
        tensors = (None if tensor is None else make_strided(tensor) for tensor in tensors)
    return NmsInputs(*tensors)


nms_options = st.fixed_dictionaries(
    {
        "metric": st.sampled_from(METRICS),
        "method": st.sampled_from(METHODS),
        "sigma": st.sampled_from([0.3, 0.05, 2.0]),
        "iou_threshold": st.sampled_from([0.3, 0.0, 0.25, 0.5, 0.8, 1.0]),
        "score_threshold": st.sampled_from([0.001, 0.0, 0.25]),
        "max_detections": st.none() | st.integers(0, 60),
        "box_format": st.sampled_from(["xyxy", "xyxy", "xywh", "cxcywh"]),
    }
)

SIOU_DEFAULTS = {
    "metric": "siou",
    "method": "gaussian",
    "sigma": 0.3,
    "iou_threshold": 0.3,
    "score_threshold": 0.001,
    "max_detections": None,
    "box_format": "xyxy",
}
