import copy
from functools import partial

import pytest
import torch
import torchvision
from support.boxes import make_clustered_boxes
from support.frameworks import HARD_AUTO, PAIR_BOXES, PAIR_SCORES, VOTING, load_functions

from focusops import Suppression, batched_nms, siou_soft_nms, vote_boxes
from focusops.integrations.mmdetection import nms_cfg

pytestmark = pytest.mark.unsanitized
BOXES, SCORES, LABELS = make_clustered_boxes(300, dtype=torch.float64)


@pytest.fixture(scope="module")
def mmcv_nms():
    return load_functions("mmcv", "ops/nms.py", ["batched_nms"])[0]


@pytest.fixture(scope="module")
def multiclass_nms(mmcv_nms):
    path = "models/layers/bbox_nms.py"
    return load_functions("mmdet", path, ["multiclass_nms"], batched_nms=mmcv_nms)[0]


def make_op(*arguments):
    return partial(nms_cfg(*arguments)["type"], torch.tensor(PAIR_BOXES), torch.tensor(PAIR_SCORES))


def test_op_follows_mmcv_calling_convention():
    config = nms_cfg(0.25)
    op, _ = config.pop("type"), config.pop("split_thr")
    rows, indices = op(BOXES, SCORES, **config, max_num=10)
    expected = siou_soft_nms(BOXES, SCORES, score_threshold=0.25, max_detections=10)
    assert torch.equal(indices, expected.indices)
    assert torch.equal(rows, torch.column_stack([BOXES[indices], expected.scores]))


def test_soft_nms_above_default_split_thr(mmcv_nms):
    boxes, scores, labels = make_clustered_boxes(12_000, dtype=torch.float64)
    inputs = boxes, 0.3 + 0.7 * scores, labels
    rows, _ = mmcv_nms(*inputs, nms_cfg(0.25))
    torch.testing.assert_close(rows[:, 4], siou_soft_nms(*inputs, score_threshold=0.25).scores)


def test_hard_nms_reads_iou_threshold_in_each_call(mmcv_nms, caplog):
    config = {"type": "nms", "iou_threshold": 0.5} | nms_cfg(0.25, HARD_AUTO)
    for config["iou_threshold"] in (0.1, 0.8):
        expected = torchvision.ops.batched_nms(BOXES, SCORES, LABELS, config["iou_threshold"])
        assert torch.equal(mmcv_nms(BOXES, SCORES, LABELS, config)[1], expected)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"iou_threshold": 0.68}, [0, 1]),
        ({"iou_threshold": 0.68, "offset": 1}, [0]),  # The offset raises the IoU to 9/13.
        ({"iou_threshold": 0.68, "score_threshold": 0.7}, [0]),
        ({"iou_threshold": 0.68, "max_num": 1}, [0]),
        ({"iou_thr": 0.68}, [0, 1]),
    ],
)
def test_options_of_mmcv_nms_apply(options, expected_indices):
    rows, indices = make_op(0.05, HARD_AUTO)(**options)
    assert indices.tolist() == expected_indices
    assert rows[:, :4].tolist() == [PAIR_BOXES[index] for index in expected_indices]


@pytest.mark.parametrize(
    ("suppression", "options", "expected_text"),
    [
        (Suppression(), {"iou_threshold": 0.6}, "nms.iou_threshold=0.6"),
        (HARD_AUTO, {}, "test_cfg.nms.update"),
        (HARD_AUTO, {"iou_threshold": 0.6, "min_score": 0.1}, "min_score"),
    ],
)
def test_unused_entry_is_logged_once(suppression, options, expected_text, caplog):
    op = make_op(0.05, suppression)
    for _ in range(2):
        copy.deepcopy(op)(**options)
    (message,) = caplog.messages
    assert expected_text in message


@pytest.mark.parametrize("suppression", [Suppression(), HARD_AUTO])
@pytest.mark.parametrize("max_num", [-1, 2, 10])
def test_score_factors_do_not_remove_undecayed_boxes(multiclass_nms, suppression, max_num):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 10], [50, 50, 60, 60], [90, 90, 99, 99]])
    scores_and_background = torch.tensor([[0.9, 0], [0.8, 0], [0.08, 0], [0.04, 0]])
    config = nms_cfg(0.05, suppression) | {"max_num": max_num}
    centerness = torch.tensor([1, 1, 0.5, 1])
    rows, _ = multiclass_nms(boxes, scores_and_background, 0.05, config, score_factors=centerness)
    assert rows[:, 4].tolist() == pytest.approx([0.9, 0.04])


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_voted_boxes_reach_result_and_input(mmcv_nms, class_agnostic):
    boxes, labels = BOXES.clone(), LABELS * (not class_agnostic)
    config = nms_cfg(0, VOTING) | {"iou_threshold": 0.4, "class_agnostic": class_agnostic}
    rows, indices = mmcv_nms(boxes, SCORES, LABELS, config)
    assert torch.equal(indices, batched_nms(BOXES, SCORES, labels, 0.4))
    expected = vote_boxes(BOXES, SCORES, indices, labels, iou_threshold=0.5)
    assert not torch.allclose(expected, BOXES[indices])
    torch.testing.assert_close(rows[:, :4], expected)
    torch.testing.assert_close(boxes[indices], expected)


def test_voting_rejects_per_class_calls(mmcv_nms):
    with pytest.raises(ValueError, match="split_thr=10"):
        mmcv_nms(BOXES.clone(), SCORES, LABELS, nms_cfg(0, VOTING) | {"split_thr": 10})
