import pytest
import torch
from support.op_recorder import record_ops

from focusops.models import create, loss, targets

pytestmark = pytest.mark.unsanitized
EMPTY_TARGET = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}


def compute_objectness_gradients(model, images, image_targets):
    """Return the losses, and the `[B, H, W, anchors]` gradient of each level's objectness."""
    levels = []
    with model.head.register_forward_hook(lambda _module, _inputs, output: levels.extend(output)):
        losses = model(images, image_targets)
    return losses, [x[..., 4] for x in torch.autograd.grad(sum(losses.values()), levels)]


def test_only_cells_that_overlap_ignore_regions_have_no_gradient(device):
    model = create("yolov5n", 2, image_size=64).to(device)
    images = torch.rand(2, 3, 128, 128, device=device)
    regions = torch.tensor([[20.0, 0, 64, 30], [40, 10, 300, 14], [2, 100, 2, 120]], device=device)
    _, expected = compute_objectness_gradients(model, images, [EMPTY_TARGET] * 2)
    expected[0][1, :2, 1:4] = expected[0][1, :1, 2:] = expected[1][1, :1] = expected[2][1, :1] = 0
    image_targets = [EMPTY_TARGET, EMPTY_TARGET | {"ignore_regions": regions}]
    _, actual = compute_objectness_gradients(model, images, image_targets)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("can_select_matches", [False, True])
def test_only_objects_have_a_loss_in_an_ignored_image(monkeypatch, can_select_matches):
    monkeypatch.setattr(loss, "_can_select_matches", lambda _: can_select_matches)
    model, images = create("yolov5n", 2), torch.rand(1, 3, 64, 64)
    regions = {"ignore_regions": torch.tensor([[0, 0, 64, 64]])}
    assert sum(model(images, [EMPTY_TARGET | regions]).values()) == 0
    target = {"boxes": torch.tensor([[16.0, 16, 22, 22]]), "labels": torch.tensor([1])}
    _, gradients = compute_objectness_gradients(model, images, [target | regions])
    # Only the anchor size (10, 13) matches, in three cells.
    assert [int(level.count_nonzero()) for level in gradients] == [3, 0, 0]


def test_ignore_regions_add_a_fixed_number_of_kernels_and_no_synchronization(monkeypatch):
    monkeypatch.setattr(loss, "_can_select_matches", lambda _: False)
    monkeypatch.setattr(targets, "_check_values", lambda *_: None)
    model, records = create("yolov5n", 2), []
    for count in (2, 2, 4):
        target = EMPTY_TARGET | {"ignore_regions": torch.tensor([[0.0, 0, 9, 9]] * count)}
        images = torch.rand(count, 3, 64, 64)
        with record_ops() as record:
            model(images, [target] * count)
        records.append(record)
    assert records[1] == records[2]
    assert records[2].synchronizations == []


@pytest.mark.parametrize(
    ("regions", "message"),
    [([1, 2, 3, 4], r"ignore_regions \[M, 4\], got \[4\]"), ([[5, 5, 1, 1]], "finite xyxy")],
)
def test_invalid_ignore_regions_raise(regions, message):
    target = EMPTY_TARGET | {"ignore_regions": torch.tensor(regions)}
    with pytest.raises(ValueError, match=message):
        create("yolov5n", 2)(torch.rand(1, 3, 64, 64), [target])
