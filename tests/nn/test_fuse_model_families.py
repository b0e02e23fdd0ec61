"""Models from torchvision, timm and Ultralytics, with random weights."""

import numpy as np
import pytest
import torch
import torchvision
from support.layers import assert_outputs_close, count_ops, randomize_batch_norm
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from focusops import fuse

pytestmark = pytest.mark.unsanitized


@torch.no_grad()
def test_resnet_runs_one_kernel_for_each_convolution(device):
    model, x = randomize_batch_norm(torchvision.models.resnet18()), torch.randn(1, 3, 64, 64)
    fused = fuse(model.train()).to(device)
    assert model.training
    assert type(fused) is type(model)
    counts = count_ops(fused, x.to(device))
    # The ReLU after each of the 8 residual additions remains.
    assert (counts["spd_conv2d"], counts["relu_"]) == (20, 8)
    assert not any("batch_norm" in name for name in counts)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_outputs_close(fused(x.to(device)).cpu(), model.eval()(x))


def make_timm_model(name):
    return pytest.importorskip("timm").create_model(name, features_only=True)


@pytest.mark.parametrize(
    "make_model",
    [
        torchvision.models.mobilenet_v3_small,
        lambda: resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        lambda: make_timm_model("test_efficientnet"),
        lambda: make_timm_model("test_byobnet"),
    ],
)
@torch.no_grad()
def test_library_model_equals_original(make_model):
    model, x = randomize_batch_norm(make_model()), torch.randn(1, 3, 64, 64)
    fused = fuse(model)
    assert_outputs_close(fused(x), model(x))
    assert count_ops(fused, x)["spd_conv2d"] >= 10


def test_ultralytics_predict_gives_original_detections():
    yolo = pytest.importorskip("ultralytics").YOLO
    original, fused = yolo("yolo11n.yaml"), yolo("yolo11n.yaml")
    fused.model = fuse(randomize_batch_norm(original.model))
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    x = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    assert count_ops(fused.model, x)["spd_conv2d"] > 70
    with torch.no_grad():
        assert_outputs_close(fused.model(x), original.model(x))
    actual, expected = (
        model.predict(image, imgsz=64, conf=1e-6, max_det=1, device="cpu", verbose=False)[0].boxes
        for model in (fused, original)
    )
    assert len(expected) == 1
    assert_outputs_close(actual.data, expected.data)
