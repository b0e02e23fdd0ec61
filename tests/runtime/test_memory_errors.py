"""Allocation failures raise, and leave the library usable."""

import subprocess
import sys

import pytest


@pytest.mark.unsanitized
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_out_of_memory_error_is_both_python_and_torch_type():
    code = """
import resource, pytest, torch, focusops
torch.set_num_threads(2)
boxes, scores = torch.ones(4).expand(2, 2**28, 4), torch.ones(1).expand(2, 2**28)
focusops.siou_soft_nms(boxes[:, :9], scores[:, :9])
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**29, resource.RLIM_INFINITY))
for call in (
    lambda: focusops.siou_soft_nms(boxes[0], scores[0]),
    lambda: focusops.siou_soft_nms(boxes, scores, max_detections=5),
    lambda: focusops.box_iou(boxes[0], boxes[0]),
    lambda: focusops.box_iou(boxes[0].requires_grad_(), boxes[0]),
    lambda: focusops.spd_conv2d(scores.expand(1, 1, 2, -1), torch.ones(64, 4, 1, 1)),
):
    assert isinstance(pytest.raises(MemoryError, call).value, torch.OutOfMemoryError)
assert len(focusops.nms(boxes[0, :9], scores[0, :9], 0.5)) == 9
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
