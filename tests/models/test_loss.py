"""The training-mode interface of `Detector`."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from support.op_recorder import detect_cuda_synchronization, record_ops
from torchvision.ops import complete_box_iou_loss

from focusops import siou_loss
from focusops.models import create, head, loss, targets

pytestmark = pytest.mark.unsanitized
EMPTY_TARGET = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
SINGLE_TARGET = {"boxes": torch.tensor([[4.0, 8, 30, 40]]), "labels": torch.tensor([1])}
INVALID_TARGETS = [
    (SINGLE_TARGET | {"labels": torch.tensor([2])}, "no background class, got 2"),
    (SINGLE_TARGET | {"labels": torch.tensor([-1])}, "no background class, got -1"),
    (SINGLE_TARGET | {"boxes": torch.tensor([[5, 5, 2, 2]])}, r"boxes, got \[5.0, 5.0, 2.0, 2.0\]"),
    (SINGLE_TARGET | {"boxes": torch.tensor([[0, 0, math.inf, 2]])}, "finite xyxy boxes"),
    (SINGLE_TARGET | {"boxes": torch.tensor([[math.nan, 0, 2, 2]])}, "finite xyxy boxes"),
]


def move_targets(image_targets, device):
    return [{key: x.to(device) for key, x in target.items()} for target in image_targets]


def compute_losses_and_gradients(model, images, image_targets):
    losses = model(images, image_targets)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.head.parameters()))


@pytest.mark.parametrize("first_target", [SINGLE_TARGET, EMPTY_TARGET])
def test_every_parameter_gets_finite_gradient(device, first_target):
    model = create("focusdet", 2).to(device)
    images = [torch.rand(3, 50, 70, device=device), torch.rand(3, 33, 20, device=device)]
    losses = model(images, move_targets([first_target, EMPTY_TARGET], device))
    assert (losses["box"] > 0) == (first_target is SINGLE_TARGET)
    total_loss = losses["box"]
    total_loss += losses["objectness"] + losses["classes"]
    total_loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_object_matches_its_cell_and_two_nearest_neighbors(device):
    anchors = torch.tensor([[[10.0, 10], [50, 10]]], device=device)
    boxes = torch.tensor([[12.0, 25, 22, 35], [-3, -3, 7, 7]], device=device)
    anchor_indices, is_match = loss.assign_anchors(boxes, anchors, [8], [(6, 7)])
    for object_index, cells in enumerate([[(1, 3), (2, 3), (2, 4)], [(0, 0)]]):
        matches = anchor_indices[..., object_index][is_match[..., object_index]]
        assert sorted(matches.tolist()) == [(y * 7 + x) * 2 for x, y in cells]


@pytest.mark.parametrize("box_loss", [siou_loss, complete_box_iou_loss])
@pytest.mark.parametrize("object_count", [0, 40])
def test_masked_candidates_give_losses_of_selected_matches(
    device, monkeypatch, box_loss, object_count
):
    model, images = create("yolov5-n5", 3, box_loss=box_loss).double(), torch.rand(2, 3, 48, 64)
    corners = torch.rand(object_count, 2) * 90 - 20
    sizes = torch.randint(12, (object_count, 2)) ** 2  # This includes boxes with no area.
    target = {"boxes": torch.cat([corners, corners + sizes], 1)}
    target["labels"] = torch.arange(object_count) % 3
    expected = compute_losses_and_gradients(model, images, [EMPTY_TARGET, target])
    monkeypatch.setattr(loss, "_can_select_matches", lambda _: False)
    actual = compute_losses_and_gradients(
        model.to(device), images.to(device), move_targets([EMPTY_TARGET, target], device)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, check_device=False)


def test_loss_launches_are_few_and_independent_of_batch_size():
    with torch.device("meta"):
        # The native loss is one kernel, but on this device it would run its reference.
        model = create("focusdet", 2, box_loss=lambda boxes, _: boxes[:, 0])

    def record_loss(batch_size):
        batch = model.make_batch(torch.empty(batch_size, 3, 64, 64, device="meta"))
        levels = [
            torch.empty(
                batch_size, 64 // stride, 64 // stride, 3, 7, device="meta", requires_grad=True
            )
            for stride in model.strides
        ]
        grid = head.get_anchor_grid(batch.pixels, model.strides)
        with record_ops("meta") as record:
            packer = targets.TargetPacker()
            ground_truth = packer.pack_targets([SINGLE_TARGET] * batch_size, batch, 2)
            arguments = grid, model.anchors, model.strides, ground_truth, model.box_loss
            torch.autograd.grad(sum(loss.compute_losses(levels, *arguments).values()), levels)
        return record

    record = record_loss(2)
    assert record == record_loss(16)
    assert len(record.kernels) <= 150
    assert (record.synchronizations, record.host_to_device_copy_count) == ([], 3)


@pytest.mark.parametrize(
    ("target", "message"),
    [*INVALID_TARGETS, (SINGLE_TARGET | {"boxes": torch.ones(4)}, r"got \[4\] and \[1\]")],
)
def test_invalid_cpu_target_raises_immediately(device, target, message):
    model, images = create("yolov5-n5", 2).to(device), torch.rand(3, 3, 32, 32, device=device)
    with pytest.raises(ValueError, match=rf"targets\[2\] .*{message}"):
        model(images, [SINGLE_TARGET, EMPTY_TARGET, target])


@pytest.mark.parametrize(("target", "message"), INVALID_TARGETS)
def test_invalid_cuda_target_gives_nan_losses_and_later_error(device, monkeypatch, target, message):
    if device == "cpu":
        event = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
        stream = SimpleNamespace(record_event=lambda: event)
        monkeypatch.setattr(targets, "_is_check_deferred", lambda _: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    model, images = create("yolov5-n5", 2).to(device), torch.rand(2, 3, 48, 48, device=device)
    valid_targets = move_targets([SINGLE_TARGET, EMPTY_TARGET], device)
    invalid_targets = move_targets([SINGLE_TARGET, target], device)
    _, expected_gradients = compute_losses_and_gradients(model, images, valid_targets)
    for report_error in (model.check_targets, lambda: model(images, valid_targets)):
        losses, gradients = compute_losses_and_gradients(model, images, invalid_targets)
        assert all(value.isnan() for value in losses.values())
        torch.testing.assert_close(gradients, expected_gradients)
        copy.deepcopy(model).check_targets()
        with pytest.raises(ValueError, match=rf"targets\[1\] .*{message}.*earlier call"):
            report_error()
    assert all(value.isfinite() for value in model(images, valid_targets).values())


def test_model_rejects_missing_targets_and_reduced_box_loss():
    model, images = create("yolov5-n5", 2), torch.rand(1, 3, 48, 48)
    with pytest.raises(ValueError, match="each of the 1 images, got None"):
        model(images)
    model.box_loss = lambda boxes, target_boxes: siou_loss(boxes, target_boxes, "mean")
    with pytest.raises(ValueError, match=r"box_loss must return one loss per pair.*got \[\]"):
        model(images, [SINGLE_TARGET])


@pytest.mark.gpu
def test_loss_with_cuda_targets_does_not_synchronize():
    model, images = create("yolov5-n5", 2).cuda(), torch.rand(2, 3, 64, 80, device="cuda")
    image_targets = move_targets([SINGLE_TARGET, EMPTY_TARGET], "cuda")
    model(images, image_targets)  # The first call autotunes the convolutions.
    with detect_cuda_synchronization():
        losses, _ = compute_losses_and_gradients(model, images, image_targets)
    assert all(value > 0 for value in losses.values())
