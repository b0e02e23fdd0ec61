import io

import pytest
import torch
from support.assertions import assert_bitwise_equal
from support.boxes import SIOU_DEFAULTS, make_clustered_boxes, stack_inputs

import focusops

pytestmark = pytest.mark.unsanitized


class NmsModule(torch.nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def forward(self, boxes, scores, labels):
        if self.masked:
            mask = scores > 0.25
            boxes, scores, labels = boxes[mask], scores[mask], labels[mask]
        return focusops.siou_soft_nms(boxes, scores, labels, max_detections=40)


def make_inputs(count, batched, device):
    inputs = (
        stack_inputs([make_clustered_boxes(count), make_clustered_boxes(count, seed=1)])
        if batched
        else make_clustered_boxes(count)
    )
    return tuple(inputs.to(device))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("max_detections", [None, 10])
def test_soft_nms_passes_opcheck(device, batched, max_detections):
    op = torch.ops.focusops.soft_nms_padded if batched else torch.ops.focusops.soft_nms
    boxes, scores, labels = make_inputs(30, batched, device)
    options = (SIOU_DEFAULTS | {"max_detections": max_detections}).values()
    torch.library.opcheck(op.default, (boxes, scores, labels, *options))


@pytest.mark.parametrize(("batched", "masked"), [(False, False), (False, True), (True, False)])
def test_soft_nms_compiles_once_for_dynamic_sizes(device, batched, masked):
    torch.compiler.reset()
    compiled = torch.compile(NmsModule(masked), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (30, 200):
            inputs = make_inputs(count, batched, device)
            assert_bitwise_equal(compiled(*inputs), NmsModule(masked)(*inputs))


def test_hard_nms_compiles(device):
    boxes, scores, labels = make_inputs(30, False, device)
    compiled = torch.compile(focusops.batched_nms, fullgraph=True, backend="aot_eager")
    expected = focusops.batched_nms(boxes, scores, labels, 0.5)
    assert torch.equal(compiled(boxes, scores, labels, 0.5), expected)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("batched", "masked"), [(False, False), (False, True), (True, False)])
def test_export_saves_and_loads_with_dynamic_sizes(device, batched, masked, strict):
    dynamic_shapes = [{int(batched): torch.export.Dim("candidates")}] * 3
    example = make_inputs(30, batched, device)
    file = io.BytesIO()
    program = torch.export.export(
        NmsModule(masked), example, dynamic_shapes=dynamic_shapes, strict=strict
    )
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    for count in (0, 1, 200):
        inputs = make_inputs(count, batched, device)
        assert_bitwise_equal(loaded(*inputs), NmsModule(masked)(*inputs))
