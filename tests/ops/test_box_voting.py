import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.boxes import make_clustered_boxes, make_strided, nms_inputs, stack_inputs

import focusops
from focusops import reference, vote_boxes


@pytest.mark.parametrize("library", [focusops, reference])
def test_vote_boxes_matches_known_values(device, library):
    rows = [[0, 0, 10, 10, 0.75, 0], [0, 0, 10, 12, 0.25, 0], [0, 0, 10, 11, 1, 1], [math.nan] * 6]
    rows = torch.tensor([*rows, [5, 5, 5, 5, 1, 0]], device=device)
    voted = library.vote_boxes(
        rows[:, :4], rows[:, 4], torch.tensor([0, 4, -1], device=device), rows[:, 5]
    )
    assert voted.tolist() == [[0, 0, 10, 10.5], [5, 5, 5, 5], [0, 0, 0, 0]]


@given(
    inputs=nms_inputs(),
    iou_threshold=st.sampled_from([0.8, 0.0, 0.3, 0.5, 1.0]),
    kept_count=st.integers(0, 80),
)
def test_vote_boxes_matches_reference(backend, inputs, iou_threshold, kept_count):
    indices = torch.randint(-1, len(inputs.scores), (kept_count,))
    expected = reference.vote_boxes(
        *inputs[:2], indices, inputs.labels, iou_threshold=iou_threshold
    )
    boxes, scores, labels = inputs.to(backend)
    actual = vote_boxes(
        boxes, scores, make_strided(indices.to(backend)), labels, iou_threshold=iou_threshold
    )
    torch.testing.assert_close(actual.cpu(), expected)


def test_vote_boxes_is_differentiable():
    boxes, scores, _ = make_clustered_boxes(12, dtype=torch.float64)
    inputs = boxes.requires_grad_(), scores.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *tensors: vote_boxes(*tensors, torch.arange(3), iou_threshold=0.3), inputs
    )


def test_batched_vote_boxes_matches_per_image():
    images = [make_clustered_boxes(3000, seed=seed) for seed in range(2)]
    boxes, scores, labels = stack_inputs(images)
    kept = focusops.siou_soft_nms(boxes, scores, labels, score_threshold=0.25)
    voted = vote_boxes(boxes, scores, kept.indices, labels)
    for actual, inputs, indices in zip(voted, images, kept.indices, strict=True):
        torch.testing.assert_close(actual, vote_boxes(*inputs[:2], indices, inputs.labels))
    with pytest.raises(ValueError, match=r"indices must lie in \[-1, 3000\)"):
        vote_boxes(boxes, scores, kept.indices + 3000)


class VotingModule(torch.nn.Module):
    def forward(self, boxes, scores, labels):
        kept = focusops.siou_soft_nms(boxes, scores, labels, max_detections=40)
        return focusops.vote_boxes(boxes, scores, kept.indices, labels, iou_threshold=0.5)


@pytest.mark.unsanitized
def test_vote_boxes_compiles_and_exports_with_dynamic_sizes(device):
    def make_inputs(count):
        images = [make_clustered_boxes(count, seed=seed) for seed in range(2)]
        return tuple(stack_inputs(images).to(device))

    torch.compiler.reset()
    module, dynamic_shapes = VotingModule(), [{1: torch.export.Dim("candidates")}] * 3
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    exported = torch.export.export(module, make_inputs(30), dynamic_shapes=dynamic_shapes).module()
    for model, counts in ((compiled, (30, 200)), (exported, (0, 1, 200))):
        for inputs in map(make_inputs, counts):
            torch.testing.assert_close(model(*inputs), module(*inputs))


@pytest.mark.unsanitized
@pytest.mark.parametrize("requires_grad", [False, True])
def test_vote_boxes_passes_opcheck(device, requires_grad):
    boxes, scores, labels = make_clustered_boxes(20).to(device)
    indices = torch.tensor([3, 0, -1], device=device)
    arguments = boxes.requires_grad_(requires_grad), scores, labels, indices, 0.5
    torch.library.opcheck(torch.ops.focusops.vote_boxes.default, arguments)


def test_vote_boxes_supports_torch_func():
    boxes, scores, labels = make_clustered_boxes(12)
    actual, expected = (
        torch.func.jacfwd(function)(boxes, scores, torch.arange(3), labels)
        for function in (vote_boxes, reference.vote_boxes)
    )
    torch.testing.assert_close(actual, expected)
