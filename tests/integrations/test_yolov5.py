import time

import pytest
import torch
import torchvision
from support.frameworks import (
    HARD_AUTO,
    PAIR_VOTED_BOX,
    VOTING,
    load_functions,
    make_pair_prediction,
)
from support.predictions import make_prediction

from focusops import Suppression, postprocess
from focusops.integrations.yolov5 import non_max_suppression

pytestmark = pytest.mark.unsanitized
GROUND_TRUTH = [torch.tensor([[2.0, 30, 30, 20, 20]]), torch.zeros(0, 5)]


@pytest.fixture(scope="module")
def yolov5_nms():
    names = "non_max_suppression", "xywh2xyxy"
    return load_functions("yolov5", "utils/general.py", names, torchvision=torchvision, time=time)[
        0
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"iou_thres": 0.1},
        {"iou_thres": 0.95, "max_det": 2**30},
        {"multi_label": True, "classes": [0, 2], "nm": 2},
        {"agnostic": True, "labels": GROUND_TRUTH, "max_det": 9},
    ],
)
def test_hard_nms_matches_yolov5(yolov5_nms, options, caplog):
    prediction = make_prediction(2, 500, 5, "yolov5")
    actual = non_max_suppression((prediction, None), suppression=HARD_AUTO, **options)
    torch.testing.assert_close(actual, yolov5_nms(prediction.clone(), **options))
    assert not caplog.messages


def test_rows_contain_decayed_scores_and_ground_truth():
    prediction = make_prediction(2, 500, 3, "yolov5")
    rows = non_max_suppression(prediction, labels=GROUND_TRUTH)
    expected = postprocess(prediction, layout="yolov5", num_classes=3).unbind()[1]
    assert rows[0][0].tolist() == [20, 20, 40, 40, 1, 2]
    assert torch.equal(rows[1], torch.column_stack(expected[:3]))


@pytest.mark.parametrize(
    ("suppression", "expected_count"),
    [(Suppression(sigma=9.0), 2), (Suppression("iou", "hard", iou_threshold=0.123), 1)],
)
def test_overridden_iou_thres_is_logged_once(suppression, expected_count, caplog):
    prediction = make_pair_prediction("yolov5")
    for iou_thres in (0.1, 0.95):
        (rows,) = non_max_suppression(prediction, 0.25, iou_thres, suppression=suppression)
        assert len(rows) == expected_count
    (message,) = caplog.messages
    assert "iou_thres=0.1" in message
    assert 'Suppression("iou", "hard")' in message


def test_vote_threshold_refines_boxes():
    (rows,) = non_max_suppression(make_pair_prediction("yolov5"), suppression=VOTING)
    torch.testing.assert_close(rows, torch.tensor([[*PAIR_VOTED_BOX, 0.9, 0]]))
