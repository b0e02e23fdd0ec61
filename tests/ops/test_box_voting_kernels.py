"""The native `vote_boxes` and `vote_detections` ops, against the plain PyTorch reference."""

import math

import pytest
import torch
from support.boxes import make_clustered_boxes
from support.predictions import make_prediction

import focusops
from focusops import reference
from focusops.reference.postprocess import vote_detections_impl

vote_boxes = torch.ops.focusops.vote_boxes
vote_detections = torch.ops.focusops.vote_detections

CLASS_COUNT = 5
IOU_THRESHOLD = 0.5
# The native ops raise RuntimeError or ValueError, depending on the version of torch.
INVALID_ARGUMENT = (RuntimeError, ValueError)


def call_on_device(op, device, *arguments):
    moved = [value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments]
    return op(*moved).cpu()


def make_voting_inputs(count, dtype=torch.float32):
    """Return boxes, scores, labels and indices of two images. The first index is padding."""
    inputs = make_clustered_boxes(2 * count, boxes_per_object=30, dtype=dtype)
    indices = torch.randint(count, (2, 35))
    indices[:, 0] = -1
    boxes, scores, labels = inputs.boxes, inputs.scores, inputs.labels
    return boxes.view(2, count, 4), scores.view(2, count), labels.view(2, count), indices


def make_detection_arguments(
    prediction,
    layout,
    multi_label=False,
    classes=None,
    agnostic=False,
    score_threshold=0.1,
    extra_count=0,
):
    """Return the arguments of `vote_detections`, and the boxes before voting."""
    detections = reference.postprocess(
        prediction,
        layout=layout,
        num_classes=CLASS_COUNT,
        num_extra=extra_count,
        suppression=focusops.Suppression("iou", "hard"),
        score_threshold=score_threshold,
        multi_label=multi_label,
        classes=classes,
        agnostic=agnostic,
        max_detections=20,
    )
    options = layout, CLASS_COUNT, multi_label, classes, agnostic, score_threshold
    arguments = [prediction, *options, detections.indices, detections.labels, IOU_THRESHOLD]
    return arguments, detections.boxes


def assert_vote_detections_matches_reference(device, arguments):
    actual = call_on_device(vote_detections, device, *arguments)
    torch.testing.assert_close(actual, vote_detections_impl(*arguments))
    return actual


@pytest.mark.parametrize("count", [1, 129, 300])
@pytest.mark.parametrize(
    ("dtype", "label_dtype"),
    [(torch.float32, None), (torch.float32, torch.int64), (torch.float64, torch.float32)],
)
def test_vote_boxes_matches_reference(backend, count, dtype, label_dtype):
    boxes, scores, labels, indices = make_voting_inputs(count, dtype)
    labels = None if label_dtype is None else labels.to(label_dtype)
    actual = call_on_device(vote_boxes, backend, boxes, scores, labels, indices, IOU_THRESHOLD)
    expected = reference.vote_boxes(boxes, scores, indices, labels, iou_threshold=IOU_THRESHOLD)
    torch.testing.assert_close(actual, expected)


def test_vote_boxes_weights_only_valid_neighbors(device):
    rows = [
        (0, 0, 10, 10, 0.75, 1),
        (10, 14, 0, 0, 0.25, 1),  # reversed corners
        (0, 0, 10, 20, 0.5, 1),  # IoU equal to the threshold
        (0, 0, 10, 11, 0.5, 2),
        (0, 0, 10, 11, -0.5, 1),
        (0, 0, 10, 11, math.inf, 1),
        (0, 0, 10, math.nan, 0.5, 1),
        (5, 5, 5, 9, 0.5, 1),  # no area, so not even its own neighbor
    ]
    table, indices = torch.tensor(rows), torch.tensor([0, 6, 7, -1])
    arguments = table[:, :4], table[:, 4], table[:, 5], indices, IOU_THRESHOLD
    actual = call_on_device(vote_boxes, device, *arguments)
    assert actual.tolist() == [[0, 0, 10, 11], [0, 0, 0, 0], [5, 5, 5, 9], [0, 0, 0, 0]]


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("classes", [None, [1, 4]])
def test_vote_detections_matches_reference(device, layout, multi_label, agnostic, classes):
    prediction = make_prediction(2, 150, CLASS_COUNT, layout, extra_count=2)
    arguments, unvoted_boxes = make_detection_arguments(
        prediction, layout, multi_label, classes, agnostic, extra_count=2
    )
    actual = assert_vote_detections_matches_reference(device, arguments)
    assert (actual - unvoted_boxes).abs().max() > 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_vote_detections_accepts_any_dtype_and_strides(backend, dtype):
    prediction = make_prediction(2, 150, CLASS_COUNT, "yolov8").to(dtype)
    for strided in prediction, prediction.mT.contiguous().mT:
        arguments, _ = make_detection_arguments(strided, "yolov8")
        assert_vote_detections_matches_reference(backend, arguments)


@pytest.mark.parametrize("multi_label", [False, True])
def test_vote_detections_ignores_non_finite_and_negative_values(device, multi_label):
    prediction = make_prediction(1, 200, CLASS_COUNT, "yolov5")
    for value in math.nan, math.inf, -0.5:
        prediction[torch.rand(prediction.shape) < 0.03] = value
    arguments, _ = make_detection_arguments(prediction, "yolov5", multi_label, score_threshold=-1.0)
    assert assert_vote_detections_matches_reference(device, arguments).isfinite().all()


def test_vote_detections_is_deterministic_and_independent_of_batch(device):
    # With over 4096 anchors, a CUDA thread reads more than one word of the voter mask.
    prediction = make_prediction(2, 4200, CLASS_COUNT, "yolov8")
    arguments, _ = make_detection_arguments(prediction, "yolov8", agnostic=True)
    batched = assert_vote_detections_matches_reference(device, arguments)
    last_image = [value[1:] if isinstance(value, torch.Tensor) else value for value in arguments]
    assert torch.equal(call_on_device(vote_detections, device, *last_image), batched[1:])


@pytest.mark.parametrize(("image_count", "count", "kept_count"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_voting_accepts_empty_inputs(device, image_count, count, kept_count):
    indices = torch.full((image_count, kept_count), -1)
    expected = torch.zeros(image_count, kept_count, 4)
    boxes, scores = torch.ones(image_count, count, 4), torch.ones(image_count, count)
    actual = call_on_device(vote_boxes, device, boxes, scores, None, indices, 0.5)
    assert torch.equal(actual, expected)
    options = "yolov8", 1, False, None, False, 0.1
    prediction = torch.ones(image_count, 5, count)
    actual = call_on_device(vote_detections, device, prediction, *options, indices, indices, 0.5)
    assert torch.equal(actual, expected)


def test_cuda_voting_returns_zeros_for_out_of_range_indices(cuda_kernels):
    indices = torch.tensor([[3, -2, 2**32, -(2**63), 2**63 - 1]])
    boxes, scores = torch.tensor([0.0, 0, 4, 4]).repeat(1, 3, 1), torch.ones(1, 3)
    actual = call_on_device(vote_boxes, cuda_kernels, boxes, scores, scores.long(), indices, 0.5)
    assert not actual.any()
    arguments = torch.ones(1, 5, 3), "yolov8", 1, True, None, False, 0.1, indices, indices, 0.5
    assert not call_on_device(vote_detections, cuda_kernels, *arguments).any()


@pytest.mark.parametrize("multi_label", [False, True])
def test_vote_detections_keeps_box_with_out_of_range_label(device, multi_label):
    prediction = torch.tensor([[[5.0, 5, 10, 10, 1, 1], [5, 6, 10, 10, 1, 1]]])
    labels = torch.tensor([[0, 1, -7, 2**32]])
    options = "yolov5", 1, multi_label, [0], False, 0.1
    indices = torch.zeros_like(labels)
    actual = call_on_device(vote_detections, device, prediction, *options, indices, labels, 0.5)
    assert actual.tolist() == [[[0, 0.5, 10, 10.5], *3 * [[0, 0, 10, 10]]]]


def test_cpu_vote_detections_rejects_out_of_range_index():
    indices = torch.tensor([[3]])
    options = "yolov8", 1, False, None, False, 0.1
    with pytest.raises(INVALID_ARGUMENT, match=r"indices must lie in \[-1, 3\), got 3"):
        vote_detections(torch.ones(1, 5, 3), *options, indices, indices, 0.5)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, "yolov9", "layout must be one of"),
        (2, 9, "prediction must have"),
        (4, [1], "classes must lie in"),
        (6, math.nan, "score_threshold must"),
        (7, torch.zeros(1, 2, dtype=torch.int32), "indices must be int64"),
        (7, torch.zeros(2, 2, dtype=torch.int64), r"indices must be \[1, K\]"),
        (8, torch.zeros(1, 2), "labels must have the dtype of indices"),
        (8, torch.zeros(1, 3, dtype=torch.int64), "labels must have the shape of indices"),
        (9, -0.5, "iou_threshold must"),
    ],
)
def test_vote_detections_torch_op_validates_arguments(device, position, value, message):
    indices = torch.zeros(1, 2, dtype=torch.int64)
    arguments = [torch.ones(1, 5, 3), "yolov8", 1, False, None, False, 0.1, indices, indices, 0.5]
    arguments[position] = value
    with pytest.raises(INVALID_ARGUMENT, match=message):
        call_on_device(vote_detections, device, *arguments)


@pytest.mark.gpu
def test_voting_replays_in_cuda_graph():
    prediction = make_prediction(2, 150, CLASS_COUNT, "yolov8")
    arguments, _ = make_detection_arguments(prediction, "yolov8", classes=[1, 4])
    arguments = [value.cuda() if isinstance(value, torch.Tensor) else value for value in arguments]
    inputs = [tensor.cuda() for tensor in make_voting_inputs(300)]

    def run_ops():
        return vote_detections(*arguments), vote_boxes(*inputs, IOU_THRESHOLD)

    expected = run_ops()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_ops()
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
