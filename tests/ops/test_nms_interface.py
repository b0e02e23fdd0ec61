import math

import numpy as np
import pytest
import torch
from support.assertions import assert_bitwise_equal
from support.boxes import SIOU_DEFAULTS, make_clustered_boxes, stack_inputs

import focusops
from focusops import Kept, _extension, siou_soft_nms, soft_nms

BOXES, SCORES, LABELS = INPUTS = make_clustered_boxes(50)
OPTIONS = tuple(SIOU_DEFAULTS.values())


@pytest.mark.parametrize(
    ("box_dtype", "score_dtype", "compute_dtype"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.int32, torch.float16, torch.float32),
        (torch.uint8, torch.float64, torch.float64),
        (torch.float64, torch.float32, torch.float64),
    ],
)
def test_scores_have_compute_dtype(device, box_dtype, score_dtype, compute_dtype):
    boxes, scores = BOXES.to(device, box_dtype), SCORES.to(device, score_dtype)
    with torch.autocast(device):
        kept = siou_soft_nms(boxes, scores)
    assert kept.scores.dtype == compute_dtype
    assert kept.scores.device == kept.indices.device == boxes.device
    assert_bitwise_equal(kept, siou_soft_nms(boxes.to(compute_dtype), scores.to(compute_dtype)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.half, torch.float64])
def test_label_dtype_does_not_change_result(device, dtype):
    kept = siou_soft_nms(BOXES.to(device), SCORES.to(device), LABELS.to(device, dtype))
    assert_bitwise_equal(kept, siou_soft_nms(*INPUTS.to(device)))


def test_soft_nms_rejects_fractional_labels(device):
    with pytest.raises(ValueError, match=r"labels must be.*(position|index) 7"):
        siou_soft_nms(BOXES.to(device), SCORES.to(device), (torch.eye(50)[7] / 2).to(device))


def test_soft_nms_accepts_column_views(device):
    rows = torch.column_stack([BOXES, SCORES, LABELS]).to(device).requires_grad_()
    kept = siou_soft_nms(rows[:, :4], rows[:, 4], rows[:, 5])
    assert not kept.scores.requires_grad
    assert_bitwise_equal(kept, siou_soft_nms(*INPUTS.to(device)))


def test_box_formats_give_equal_results():
    boxes = BOXES.round()
    corner, size = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    for name, origin in (("xywh", corner), ("cxcywh", corner + size / 2)):
        kept = siou_soft_nms(torch.cat([origin, size], 1), SCORES, box_format=name)
        assert_bitwise_equal(kept, siou_soft_nms(boxes, SCORES))


def make_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def make_record_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layout",
    [
        np.asarray,
        np.asfortranarray,
        make_read_only,
        make_record_field,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
    ],
)
def test_numpy_inputs_give_numpy_outputs(layout):
    arrays = [layout(tensor.numpy()) for tensor in (BOXES, SCORES, LABELS)]
    kept = siou_soft_nms(*arrays)
    assert_bitwise_equal(Kept(*map(torch.from_numpy, kept)), siou_soft_nms(BOXES, SCORES, LABELS))
    assert isinstance(focusops.batched_nms(*arrays, np.float32(0.5)), np.ndarray)


def test_unbind_supports_numpy_batch():
    images = [make_clustered_boxes(50, seed=seed) for seed in range(2)]
    kept = siou_soft_nms(*(tensor.numpy() for tensor in stack_inputs(images)), score_threshold=0.25)
    for image, inputs in zip(kept.unbind(), images, strict=True):
        assert image.indices.tolist() == siou_soft_nms(*inputs, score_threshold=0.25)[0].tolist()


@pytest.mark.parametrize("library", [focusops, focusops.reference])
@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"boxes": BOXES.tolist()}, TypeError, "boxes must be a torch.Tensor or a numpy.*got list"),
        ({"boxes": BOXES[:, :3]}, ValueError, r"boxes must have shape \[N, 4\].*got \[50, 3\]"),
        ({"boxes": BOXES.cfloat()}, TypeError, "boxes must hold integers or floats.*complex"),
        ({"boxes": BOXES[:1].expand(2**28 + 1, 4)}, ValueError, "at most 268,435,456"),
        ({"scores": SCORES[:, None]}, ValueError, r"scores must have shape \[50\].*\[50, 1\]"),
        ({"scores": SCORES.numpy()}, TypeError, "scores must be a torch.Tensor.*got ndarray"),
        ({"scores": SCORES.to("meta")}, ValueError, "scores must be on cpu.*got meta"),
        ({"labels": LABELS[1:]}, ValueError, r"labels must have shape \[50\].*got \[49\]"),
        ({"labels": SCORES}, ValueError, "labels must be"),
        ({"metric": "giou"}, ValueError, "metric must be one of 'iou', .*got 'giou'"),
        ({"method": "soft"}, ValueError, "method must be one of 'gaussian', .*got 'soft'"),
        ({"box_format": "yxyx"}, ValueError, "box_format must be one of"),
        ({"sigma": 0}, ValueError, "sigma must be positive, got 0"),
        ({"sigma": "0.5"}, TypeError, "sigma must be a number"),
        ({"iou_threshold": 50}, ValueError, r"iou_threshold must lie in \[0, 1\], got 50"),
        ({"iou_threshold": math.nan}, ValueError, "iou_threshold must lie in"),
        ({"score_threshold": -1}, ValueError, "score_threshold must be at least 0"),
        ({"score_threshold": math.nan, "method": "hard"}, ValueError, "must be a number"),
        ({"max_detections": -1}, ValueError, "max_detections must be at least 0, got -1"),
        ({"max_detections": 1.5}, TypeError, "max_detections must be an integer"),
    ],
)
def test_soft_nms_rejects_invalid_arguments(library, overrides, error, message):
    with pytest.raises(error, match=message):
        library.soft_nms(**{"boxes": BOXES, "scores": SCORES} | overrides)


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (0, BOXES[:, :3]),
        (0, BOXES[None]),
        (0, BOXES.half()),
        (1, SCORES[1:]),
        (1, SCORES.double()),
        (2, LABELS[1:]),
        (2, LABELS.int()),
        (3, "giou"),
        (4, ""),
        (5, -1.0),
        (6, math.nan),
        (7, -1.0),
        (8, -1),
        (9, "yxyx"),
    ],
)
def test_soft_nms_torch_op_validates_arguments(device, index, value):
    arguments = [BOXES, SCORES, LABELS, *OPTIONS]
    arguments[index] = value
    arguments = [a.to(device) if torch.is_tensor(a) else a for a in arguments]
    with pytest.raises(ValueError, match="must"):
        _extension.call_op(torch.ops.focusops.soft_nms, *arguments)


def test_worker_thread_error_keeps_its_message():
    torch.set_num_threads(2)
    boxes, scores, _ = stack_inputs([make_clustered_boxes(50)] * 4)
    with pytest.raises(ValueError, match="labels must be"):
        soft_nms(boxes, scores, scores)


def test_unknown_instruction_set_error_lists_valid_names():
    with pytest.raises(ValueError, match=focusops.instruction_set()):
        focusops.select_instruction_set("mmx")
