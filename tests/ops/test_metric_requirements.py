"""What pruning in the NMS kernels needs of each metric: Note [Metric requirements] in csrc/common.

The kernels skip pairs on the strength of these properties, so their output cannot reveal a
violation. The properties are tested on the reference, and the kernels against the reference.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.assertions import assert_bitwise_equal

import focusops
from focusops._tensor_utils import to_xyxy
from focusops._types import METRICS
from focusops.reference.box_iou import compute_similarity

# The metric that is the overlap ratio of each metric. A new metric needs an entry.
OVERLAP_RATIOS = {"iou": "iou", "siou": "iou", "diou": "iou", "ios": "ios"}

pytestmark = pytest.mark.parametrize("metric", METRICS)


@st.composite
def box_pairs(draw, count=200):
    """`[2, count, 4]`. A coarse grid gives equal, nested, touching and zero-area boxes."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    step_count = draw(st.sampled_from([4, 30, 2**20]))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    coordinates = torch.randint(step_count, (2, count, 4), generator=generator).to(dtype)
    offset, scale = draw(st.sampled_from([0, -0.5, 1000])), draw(st.floats(1e-3, 1e5))
    return to_xyxy((coordinates / step_count + offset) * scale, "xyxy")


@given(pairs=box_pairs())
def test_metric_is_symmetric_and_bounded_by_overlap_ratio(metric, pairs):
    a, b = pairs
    similarity = compute_similarity(a, b, metric)
    overlap_ratio = compute_similarity(a, b, OVERLAP_RATIOS[metric])
    assert_bitwise_equal(similarity, compute_similarity(b, a, metric))
    assert (similarity <= overlap_ratio).all()
    assert ((overlap_ratio >= 0) & (overlap_ratio <= 1)).all()


@given(pairs=box_pairs())
def test_metric_is_not_positive_without_intersection(metric, pairs):
    is_disjoint = (pairs[..., 2:].amin(0) <= pairs[..., :2].amax(0)).any(-1)
    assert (compute_similarity(*pairs, metric)[is_disjoint] <= 0).all()
    assert (compute_similarity(*pairs, OVERLAP_RATIOS[metric])[is_disjoint] == 0).all()


@settings(max_examples=15)
@given(pairs=box_pairs(count=40), iou_threshold=st.sampled_from([0.0, 0.3, 0.7]))
def test_kernel_metric_is_symmetric_and_prunes_no_neighbor(backend, metric, pairs, iou_threshold):
    def measure_similarity(boxes):
        """Linear decay multiplies the second score of 1 by 1 minus the similarity."""
        kept = focusops.soft_nms(
            boxes.flatten(0, 1).to(backend),
            boxes.new_tensor([2, 1]).repeat_interleave(40).to(backend),
            labels=torch.arange(40, device=backend).repeat(2),
            metric=metric,
            method="linear",
            iou_threshold=iou_threshold,
            score_threshold=0,
        )
        return 1 - boxes.new_zeros(80).scatter(0, kept.indices.cpu(), kept.scores.cpu())[40:]

    actual, expected = measure_similarity(pairs), compute_similarity(*pairs.double(), metric)
    assert_bitwise_equal(actual, measure_similarity(pairs.flip(0)))
    tolerance = 16 * torch.finfo(pairs.dtype).eps
    is_unambiguous = (expected - iou_threshold).abs() > tolerance
    error = actual - expected.where(expected > iou_threshold, 0)
    assert (error[is_unambiguous].abs() <= tolerance).all()


def test_reference_rejects_unknown_metric(metric):
    with pytest.raises(ValueError, match=f"metric must be one of .*'{metric}'.* got 'giou'"):
        compute_similarity(torch.ones(4), torch.ones(4), "giou")
