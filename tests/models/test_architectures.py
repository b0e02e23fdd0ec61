import subprocess
import sys

import pytest
import torch
from support.weights import make_seeded_state_dict

import focusops
from focusops.models import create

pytestmark = pytest.mark.unsanitized


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def count_folded_parameters(model):
    """The papers count each BatchNorm as folded into the bias of its convolution."""
    norms = (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d))
    return count_parameters(model) - sum(norm.num_features for norm in norms)


@pytest.mark.parametrize(
    ("name", "class_count", "parameter_count", "folded_parameter_count"),
    [
        ("yolov5n", 80, 1_872_157, 1_867_405),
        ("yolov5s", 1, 7_022_326, 7_012_822),
        ("yolov5-n5", 1, 1_890_788, 1_886_532),
        ("yolov5-pb", 1, 2_031_076, 2_026_308),
        ("sf-yolov5", 1, 2_237_028, 2_231_684),
        ("sf-yolov5l", 1, 15_554_212, 15_537_124),
        ("sf-yolov5-p5", 20, 4_596_385, 4_588_481),
        ("focusdet", 10, 9_319_732, 9_309_460),
    ],
)
def test_parameter_counts(name, class_count, parameter_count, folded_parameter_count):
    with torch.device("meta"):
        model = create(name, class_count)
    assert count_parameters(model) == parameter_count
    assert count_folded_parameters(model) == folded_parameter_count


@pytest.mark.parametrize("name", ["yolov5s", "yolov5-pb", "sf-yolov5-p5", "focusdet"])
def test_fused_inference_matches_autograd_forward(name):
    model = create(name, 2).eval()
    model.load_state_dict(make_seeded_state_dict(model))
    batch = model.double().make_batch(torch.rand(2, 3, 64, 96)).pixels
    expected = model.predict(batch)
    with torch.no_grad():
        torch.testing.assert_close(focusops.fuse(model).predict(batch), expected)


def test_ablations_remove_their_parameters():
    with torch.device("meta"):
        without_bottom_focus = create("focusdet", 10, bottom_focus=False)
        complete, without_attention = create("focusdet", 1), create("focusdet", 1, attention=False)
    assert round(count_folded_parameters(without_bottom_focus), -3) == 9_144_000
    assert count_parameters(complete) - count_parameters(without_attention) == 4 * 512**2 + 27 * 512
    with pytest.raises(ValueError, match="only to 'focusdet'"):
        create("sf-yolov5", 1, attention=False)


def test_import_loads_no_optional_dependency():
    code = "import sys, focusops; assert not {'torchvision', 'PIL', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
