"""A failed tensor allocation is an out-of-memory error only if memory is its cause."""

import pytest
import torch

import focusops

# ASan reports an allocation above its size limit.
pytestmark = pytest.mark.unsanitized


def test_exhausted_allocator_raises_both_out_of_memory_types(device):
    boxes = torch.ones(4, device=device).expand(2**28, 4)  # The IoU matrix needs 2**58 bytes.
    with pytest.raises(torch.OutOfMemoryError, match="allocate") as exception_info:
        focusops.box_iou(boxes, boxes)
    assert isinstance(exception_info.value, MemoryError)


def test_size_overflow_keeps_its_own_message(device):
    boxes = torch.ones(4, device=device).expand(2**31, 4)
    with pytest.raises(RuntimeError, match="overflow") as exception_info:
        focusops.box_iou(boxes, boxes)
    assert not isinstance(exception_info.value, (MemoryError, torch.OutOfMemoryError))
