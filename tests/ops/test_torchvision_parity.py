"""The ops take the inputs of torchvision ops, and differ only as docs/frameworks.md lists."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support.assertions import assert_bitwise_equal
from support.boxes import make_clustered_boxes

import focusops

ops = pytest.importorskip("torchvision.ops")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

BOXES, SCORES, LABELS = make_clustered_boxes(60)
# Integer coordinates convert between formats exactly.
BOXES = BOXES.round()

parametrize_library = pytest.mark.parametrize("library", [focusops, focusops.reference])
parametrize_format = pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])


def make_bounding_boxes(xyxy, box_format):
    data = ops.box_convert(xyxy, "xyxy", box_format)
    return tv_tensors.BoundingBoxes(data, format=box_format, canvas_size=(640, 640))


@parametrize_library
def test_empty_tensor_is_an_empty_list_of_boxes(device, library):
    empty = torch.tensor([], device=device)
    expected = ops.batched_nms(empty, empty, empty, 0.5)
    assert_bitwise_equal(library.batched_nms(empty, empty, empty, 0.5), expected)
    assert_bitwise_equal(library.nms(empty, empty, 0.5), expected)
    assert_bitwise_equal(library.siou_soft_nms(empty, empty), focusops.Kept(expected, empty))
    assert library.vote_boxes(empty, empty, expected).shape == (0, 4)
    assert library.nms(np.array([]), np.array([]), 0.5).shape == (0,)


@parametrize_library
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint16, torch.float16])
def test_batched_nms_accepts_cpu_labels_of_any_real_dtype(device, library, dtype):
    labels = LABELS.to(dtype)
    actual = library.batched_nms(BOXES.to(device), SCORES.to(device), labels, 0.5)
    assert_bitwise_equal(actual, ops.batched_nms(BOXES, SCORES, labels, 0.5))


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="no quantized tensors")
def test_nms_accepts_quantized_tensors():
    boxes = torch.quantize_per_tensor(BOXES, 1.0, 0, torch.quint8)
    scores = torch.quantize_per_tensor(torch.randperm(60) / 64, 1 / 64, 0, torch.quint8)
    assert_bitwise_equal(focusops.nms(boxes, scores, 0.45), ops.nms(boxes, scores, 0.45))


@parametrize_library
@parametrize_format
def test_box_iou_accepts_fmt(library, box_format):
    boxes, expected = ops.box_convert(BOXES, "xyxy", box_format), ops.box_iou(BOXES, BOXES)
    torch.testing.assert_close(library.box_iou(boxes, boxes, box_format), expected)
    actual = library.box_iou(boxes.numpy(), boxes.numpy(), fmt=box_format)
    torch.testing.assert_close(actual, expected.numpy())


@pytest.mark.parametrize(
    ("second_box", "second_score", "iou_threshold", "expected", "torchvision_expected"),
    [
        pytest.param([0, 0, 10, 3], 0.8, 0.3, [0, 1], [0], id="IoU equal to the threshold"),
        pytest.param([10, 0, 0, 10], 0.8, 0.5, [0], [0, 1], id="swapped corners"),
        pytest.param([0, 0, 10, 10], math.nan, 0.5, [0], [1], id="NaN score"),
        pytest.param([20, 0, 30, 10], -math.inf, 0.5, [0], [0, 1], id="infinite score"),
        pytest.param([0, 0, math.nan, 10], 0.8, 0.5, [0], [0, 1], id="NaN coordinate"),
    ],
)
def test_documented_nms_differences(
    second_box, second_score, iou_threshold, expected, torchvision_expected
):
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], second_box]), torch.tensor([0.9, second_score])
    assert focusops.nms(boxes, scores, iou_threshold).tolist() == expected
    assert ops.nms(boxes, scores, iou_threshold).tolist() == torchvision_expected


@parametrize_library
@parametrize_format
@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_every_op_reads_bounding_boxes_in_their_format(device, library, box_format, return_type):
    xyxy, scores, labels = BOXES.to(device), SCORES.to(device), LABELS.to(device)
    boxes = make_bounding_boxes(xyxy, box_format)
    for call in (
        lambda boxes: library.siou_soft_nms(boxes, scores, labels).scores,
        lambda boxes: library.soft_nms(boxes, scores).scores,
        lambda boxes: library.nms(boxes, scores, 0.5),
        lambda boxes: library.batched_nms(boxes, scores, labels, 0.5),
        lambda boxes: library.vote_boxes(boxes, scores, labels, iou_threshold=0.5),
        lambda boxes: library.box_iou(boxes, boxes),
        lambda boxes: library.box_siou(boxes, xyxy),
        lambda boxes: library.siou_loss(xyxy.flip(0), boxes),
    ):
        with tv_tensors.set_return_type(return_type):
            actual = call(boxes)
        assert type(actual) is torch.Tensor
        assert_bitwise_equal(actual, call(xyxy))


def test_box_format_describes_only_the_plain_tensor():
    predicted = ops.box_convert(BOXES.flip(0), "xyxy", "cxcywh").requires_grad_()
    targets = make_bounding_boxes(BOXES, "xywh"), ops.box_convert(BOXES, "xyxy", "cxcywh")
    losses = [focusops.siou_loss(predicted, t, "sum", box_format="cxcywh") for t in targets]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, predicted)) for loss in losses))


@pytest.mark.unsanitized
@pytest.mark.skipif(torch.__version__ < "2.12", reason="aot_eager rejects any BoundingBoxes input")
def test_bounding_boxes_keep_their_format_when_compiled():
    def run_ops(boxes):
        return focusops.box_iou(boxes, boxes), focusops.nms(boxes, SCORES, 0.5)

    compiled = torch.compile(run_ops, fullgraph=True, backend="aot_eager")
    for box_format in ("xywh", "cxcywh"):
        assert_bitwise_equal(compiled(make_bounding_boxes(BOXES, box_format)), run_ops(BOXES))


def test_conflicting_formats_are_rejected():
    boxes = make_bounding_boxes(BOXES, "xywh")
    for call in (
        partial(focusops.soft_nms, boxes, SCORES),
        partial(focusops.box_iou, boxes, boxes),
    ):
        call(box_format="xywh")
        with pytest.raises(ValueError, match=r"must match boxes1?.format \('xywh'\), got 'cxcywh'"):
            call(box_format="cxcywh")
    with pytest.raises(ValueError, match="fmt and box_format must agree, got 'xywh' and 'cxcywh'"):
        focusops.box_iou(BOXES, BOXES, "xywh", box_format="cxcywh")
    rotated = tv_tensors.BoundingBoxes(torch.ones(60, 5), format="XYWHR", canvas_size=(640, 640))
    with pytest.raises(ValueError, match=r"boxes\.format must be one of .* got 'xywhr'"):
        focusops.nms(rotated, SCORES, 0.5)
