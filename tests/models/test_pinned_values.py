"""State-dict keys, losses and gradients that focusops 0.1.0 gave, and that must not change."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from support.weights import make_seeded_state_dict, make_seeded_tensor, project_tensors

from focusops.models import create

pytestmark = pytest.mark.unsanitized
EXPECTED = json.loads(Path(__file__).with_name("pinned_values.json").read_text())
CLASS_COUNTS = {"focusdet": 3, "sf-yolov5": 1, "sf-yolov5-p5": 2}


def hash_state_dict_layout(name):
    """The order is included, because checkpoints number the optimizer's state by it."""
    with torch.device("meta"):
        state_dict = create(name, 2).state_dict()
    lines = [f"{key} {list(tensor.shape)} {tensor.dtype}" for key, tensor in state_dict.items()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def compute_losses_and_gradients(name):
    class_count = CLASS_COUNTS[name]
    model = create(name, class_count, image_size=128)
    model.load_state_dict(make_seeded_state_dict(model))
    images, targets = [], []
    for index, (height, width, box_count) in enumerate([(90, 160, 30), (70, 40, 0), (64, 64, 9)]):
        image_size = torch.tensor([width, height])
        centers = make_seeded_tensor(f"centers/{index}", (box_count, 2), 0, 1) * image_size
        radii = make_seeded_tensor(f"radii/{index}", (box_count, 2), 0, 4).exp()
        boxes = torch.cat([centers - radii, centers + radii], 1)
        images.append(make_seeded_tensor(f"image/{index}", (3, height, width), 0, 1))
        targets.append({"boxes": boxes, "labels": torch.arange(box_count) % class_count})
    losses = model(images, targets)
    sum(losses.values()).backward()
    gradients = {key: parameter.grad for key, parameter in model.named_parameters()}
    return {key: loss.item() for key, loss in losses.items()}, project_tensors(gradients)


@pytest.mark.parametrize("name", EXPECTED["state_dict_hashes"])
def test_state_dict_keys_and_shapes_are_unchanged(name):
    assert hash_state_dict_layout(name) == EXPECTED["state_dict_hashes"][name]


@pytest.mark.parametrize("name", CLASS_COUNTS)
def test_losses_and_gradients_are_unchanged(name):
    losses, projection = compute_losses_and_gradients(name)
    expected_losses, expected_projection = EXPECTED["losses_and_gradients"][name]
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert projection == pytest.approx(expected_projection, abs=2e-3 * expected_projection[0])
