"""`Suppression`, and its effect on `postprocess`."""

import dataclasses
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.assertions import assert_bitwise_equal
from support.predictions import make_prediction

import focusops
from focusops import Suppression, postprocess, reference
from focusops._tensor_utils import to_xyxy
from focusops.reference.postprocess import postprocess_impl


@pytest.mark.parametrize(
    ("method", "auto_value", "none_value"),
    [("gaussian", 0.3, 0.0), ("linear", 0.3, 0.3), ("hard", 0.5, 0.5)],
)
def test_iou_threshold_resolves_by_method(method, auto_value, none_value):
    suppression = Suppression(method=method)
    assert suppression.iou_threshold == "auto"
    assert suppression.get_iou_threshold() == auto_value
    assert dataclasses.replace(suppression, iou_threshold=None).get_iou_threshold() == none_value
    assert dataclasses.replace(suppression, iou_threshold=0.7).get_iou_threshold() == 0.7


def test_hard_suppression_matches_soft_nms_default():
    """The IoU of the two boxes is 0.43."""
    prediction = torch.tensor([[[5, 5, 10, 10, 0.9], [9, 5, 10, 10, 0.8]]]).mT
    hard = Suppression("iou", "hard")
    detections = postprocess(prediction, layout="yolov8", num_classes=1, suppression=hard)
    kept = focusops.soft_nms(detections.boxes[0], detections.scores[0], method="hard")
    assert detections.indices[0].tolist() == kept.indices.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "giou"}, "metric must be one of .* got 'giou'"),
        ({"method": "soft"}, "method must be one of .* got 'soft'"),
        ({"sigma": 0}, "sigma must be positive, got 0"),
        ({"iou_threshold": "0.5"}, "iou_threshold must be a number, None or 'auto', got '0.5'"),
        ({"iou_threshold": 50}, r"iou_threshold must lie in \[0, 1\], got 50"),
        ({"vote_threshold": math.nan}, r"vote_threshold must lie in \[0, 1\], got nan"),
        ({"vote_threshold": True}, "vote_threshold must be a number, got True"),
    ],
)
def test_suppression_rejects_invalid_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Suppression(**options)


@pytest.mark.parametrize(
    "value", [Suppression(vote_threshold=0.8), focusops.Kept(0, 1), focusops.Detections(*range(5))]
)
def test_pickle_records_no_private_module(value):
    data = pickle.dumps(value)
    assert b"focusops._" not in data
    assert pickle.loads(data) == value


@pytest.mark.parametrize("library", [focusops, reference])
@pytest.mark.parametrize(
    ("agnostic", "expected_y2"),
    [(False, [11, 10.5, 0]), (True, [(0.875 * 11 + 0.75 * 10 + 0.25 * 12) / 1.875, 0, 0])],
)
def test_voting_matches_known_values(device, library, agnostic, expected_y2):
    """The last anchor is below `score_threshold`, so it must not vote."""
    rows = [
        [5, 5, 10, 10, 0.75, 0],
        [5, 6, 10, 12, 0.25, 0],
        [5, 5.5, 10, 11, 0, 0.875],
        [5, 4.5, 10, 9, 0.125, 0],
    ]
    detections = library.postprocess(
        torch.tensor([rows], device=device).mT,
        layout="yolov8",
        num_classes=2,
        suppression=Suppression("iou", "hard", vote_threshold=0.8),
        score_threshold=0.2,
        agnostic=agnostic,
        max_detections=3,
    )
    assert detections.boxes[0, :, 3].tolist() == pytest.approx(expected_y2)


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(0, 2), st.sampled_from([0, 1, 80])),
    layout=st.sampled_from(["yolov5", "yolov8"]),
    options=st.fixed_dictionaries(
        {
            "multi_label": st.booleans(),
            "classes": st.sampled_from([None, [0, 2], []]),
            "score_threshold": st.sampled_from([0.05, 0.25]),
        }
    ),
    agnostic=st.booleans(),
    max_detections=st.sampled_from([None, 0, 10, 100]),
)
def test_voting_matches_vote_boxes_on_the_candidates(
    device, shape, layout, options, agnostic, max_detections
):
    prediction = make_prediction(*shape, 3, layout).to(device)
    options = options | {"layout": layout, "num_classes": 3}
    # No IoU is above 1, so this returns every candidate.
    keep_all = Suppression("iou", "hard", iou_threshold=1)
    candidates = postprocess(prediction, suppression=keep_all, **options)
    options |= {"agnostic": agnostic, "max_detections": max_detections}
    unvoted = postprocess(prediction, **options)
    voted = postprocess(prediction, suppression=Suppression(vote_threshold=0.5), **options)

    assert_bitwise_equal(voted[1:], unvoted[1:])
    assert (voted.boxes[voted.indices < 0] == 0).all()
    for actual, image in zip(voted.unbind(), candidates.unbind(), strict=True):
        is_same_anchor = actual.indices[:, None] == image.indices
        rows = (is_same_anchor & (actual.labels[:, None] == image.labels)).nonzero()[:, 1]
        labels = None if agnostic else image.labels
        expected = reference.vote_boxes(image.boxes, image.scores, rows, labels, iou_threshold=0.5)
        torch.testing.assert_close(actual.boxes, expected)


def test_voting_accepts_numpy():
    prediction = make_prediction(1, 50, 3, "yolov8")
    options = {"layout": "yolov8", "num_classes": 3, "suppression": Suppression(vote_threshold=0.5)}
    actual = postprocess(prediction.numpy(), **options).boxes
    assert_bitwise_equal(actual, postprocess(prediction, **options).boxes.numpy())


def test_reference_rejects_unknown_layout_method_and_box_format():
    """Devices with no kernel call these functions without the public checks."""

    def run_reference(layout, method):
        prediction = torch.ones(1, 5, 5)
        postprocess_impl(prediction, layout, 1, False, None, False, "iou", method, 1, 0.5, 0, None)

    with pytest.raises(ValueError, match=r"layout must be one of .* got 'ssd'"):
        run_reference("ssd", "hard")
    with pytest.raises(ValueError, match=r"method must be one of .* got 'soft'"):
        run_reference("yolov8", "soft")
    with pytest.raises(ValueError, match=r"box_format must be one of .* got 'yxyx'"):
        to_xyxy(torch.ones(4), "yxyx")
