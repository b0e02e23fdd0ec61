import pytest
import torch
from torchvision import ops

from focusops.training.box_losses import ciou_loss, giou_loss

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize(
    ("box_loss", "torchvision_loss"),
    [(giou_loss, ops.generalized_box_iou_loss), (ciou_loss, ops.complete_box_iou_loss)],
)
def test_box_loss_and_gradient_match_torchvision(box_loss, torchvision_loss):
    boxes, target_boxes = ops.box_convert(torch.rand(2, 500, 4).double() * 50, "xywh", "xyxy")
    target_boxes[:10] = boxes[:10]
    boxes = boxes.clone().requires_grad_()
    actual, expected = box_loss(boxes, target_boxes), torchvision_loss(boxes, target_boxes)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), boxes) for x in (actual, expected)))
