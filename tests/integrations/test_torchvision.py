import copy
import pickle
from functools import partial

import pytest
import torch
from support.frameworks import HARD_AUTO, VOTING
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from focusops import Suppression, batched_nms, siou_soft_nms, vote_boxes
from focusops.integrations.torchvision import enable

pytestmark = pytest.mark.unsanitized


def make_resnet_detector(detector_class, **options):
    single_stage = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    levels = {} if issubclass(detector_class, detection.FasterRCNN) else single_stage
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, trainable_layers=5, **levels
    )
    return detector_class(backbone, 3, min_size=64, max_size=64, **options)


MODELS = {
    "faster": partial(make_resnet_detector, detection.FasterRCNN, rpn_post_nms_top_n_test=100),
    "mask": partial(
        make_resnet_detector,
        detection.MaskRCNN,
        box_detections_per_img=8,
        rpn_post_nms_top_n_test=30,
    ),
    "retinanet": partial(make_resnet_detector, detection.RetinaNet, score_thresh=0.001),
    "fcos": partial(make_resnet_detector, detection.FCOS, score_thresh=0.01),
    "ssd": partial(detection.ssdlite320_mobilenet_v3_large, weights_backbone=None, num_classes=3),
}


@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_detector_uses_suppression(make_model, caplog):
    model, images = make_model().eval(), [torch.rand(3, 64, 64)] * 2
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()  # In eval mode, random weights give every anchor the same score.
    model.transform.postprocess = lambda results, *_: results
    head = getattr(model, "roi_heads", model)
    head.nms_thresh, max_detections = 0.35, head.detections_per_img
    original = model(images)[0]
    with enable(model, HARD_AUTO):
        torch.testing.assert_close(model(images)[0], original)
    with enable(model, VOTING):
        voted = model(images)[0]
    assert not caplog.messages
    with enable(model):
        model_copy = copy.deepcopy(model)
    assert "postprocess_detections" not in vars(head)
    soft = model_copy(images)[0]
    (message,) = caplog.messages
    assert "nms_thresh=0.35" in message

    head.nms_thresh, head.detections_per_img, head.mask_roi_pool = 1.0, 10**6, None
    candidates = model(images)[0]
    boxes, scores, labels = (candidates[key].detach() for key in ("boxes", "scores", "labels"))
    expected = siou_soft_nms(
        boxes, scores, labels, score_threshold=head.score_thresh, max_detections=max_detections
    )
    torch.testing.assert_close(soft["scores"], expected.scores)
    indices = batched_nms(boxes, scores, labels, 0.35)[:max_detections]
    expected_boxes = vote_boxes(boxes, scores, indices, labels, iou_threshold=0.5)
    torch.testing.assert_close(voted["boxes"].sort(0).values, expected_boxes.sort(0).values)


def test_pickled_model_keeps_suppression():
    model, images = MODELS["retinanet"]().eval(), [torch.rand(3, 64, 64)]
    original = model(images)[0]["scores"]
    with enable(model, Suppression(iou_threshold=0)):
        expected, serialized = model(images)[0]["scores"], pickle.dumps(model)
    assert not torch.equal(expected, original)
    assert torch.equal(pickle.loads(serialized)(images)[0]["scores"], expected)


def test_enable_rejects_other_models():
    with pytest.raises(TypeError, match="torchvision's detectors"):
        enable(torch.nn.Linear(1, 1))
