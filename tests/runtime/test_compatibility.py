"""The op schemas, public names and exported programs of version 0.1.0 must stay valid."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import focusops

NMS_ARGUMENTS = (
    "Tensor boxes, Tensor scores, Tensor? labels, str metric, str method, float sigma, "
    "float iou_threshold, float score_threshold, SymInt? max_detections, str box_format"
)
CONV_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, int scale, int stride, int padding, str activation, "
    "bool channels_last"
)
SCHEMAS = [
    f"soft_nms({NMS_ARGUMENTS}) -> (Tensor, Tensor)",
    f"soft_nms_padded({NMS_ARGUMENTS}) -> (Tensor, Tensor)",
    "postprocess(Tensor prediction, str layout, int num_classes, bool multi_label, int[]? classes, "
    "bool agnostic, str metric, str method, float sigma, float iou_threshold, "
    "float score_threshold, SymInt? max_detections) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "vote_boxes(Tensor boxes, Tensor scores, Tensor? labels, Tensor indices, float iou_threshold) "
    "-> Tensor",
    "compare_boxes(Tensor boxes1, Tensor boxes2, str metric, str form, str box_format) -> Tensor",
    "compare_boxes_backward(Tensor upstream, Tensor boxes1, Tensor boxes2, str metric, str form, "
    "str box_format) -> (Tensor, Tensor)",
    f"spd_conv2d({CONV_ARGUMENTS}) -> Tensor",
    f"implicit_gemm({CONV_ARGUMENTS}) -> Tensor",
]

# The parameter names of each op, with `*` before the keyword-only ones.
OP_PARAMETERS = {
    "siou_soft_nms": "boxes scores labels * sigma iou_threshold score_threshold max_detections "
    "box_format",
    "soft_nms": "boxes scores labels * metric method sigma iou_threshold score_threshold "
    "max_detections box_format",
    "nms": "boxes scores iou_threshold *",
    "batched_nms": "boxes scores idxs iou_threshold *",
    "postprocess": "prediction * layout num_classes num_extra suppression score_threshold "
    "multi_label classes agnostic max_detections",
    "vote_boxes": "boxes scores indices labels * iou_threshold",
    "box_iou": "boxes1 boxes2 * aligned box_format",
    "box_siou": "boxes1 boxes2 * aligned box_format",
    "siou_loss": "boxes1 boxes2 reduction * box_format",
    "space_to_depth": "x scale * order",
    "spd_conv2d": "x weight bias * scale padding activation order",
}
OTHER_NAMES = [
    "focusops:Detections.unbind",
    "focusops:Kept.unbind",
    "focusops:Suppression",
    "focusops:cuda_convolution",
    "focusops:fuse",
    "focusops:instruction_set",
    "focusops:instruction_sets",
    "focusops:select_instruction_set",
    "focusops:models.create",
    "focusops:nn.SPDConv.from_module",
    "focusops.training.checkpoint:read_checkpoint",
    "focusops.integrations.mmdetection:nms_cfg",
    "focusops.integrations.torchvision:enable",
    "focusops.integrations.yolov5:non_max_suppression",
]


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_schema_only_gains_trailing_default_arguments(text):
    released = torch._C.parse_schema(f"focusops::{text}")
    current = getattr(torch.ops.focusops, text.partition("(")[0]).default._schema
    arguments, returns = str(released).split(") -> ")
    assert str(current).startswith((f"{arguments})", f"{arguments}, "))
    assert str(current).endswith(f") -> {returns}")
    new_arguments = current.arguments[len(released.arguments) :]
    assert all(argument.has_default_value() for argument in new_arguments)


@pytest.mark.parametrize("library", [focusops, focusops.reference])
@pytest.mark.parametrize("name", OP_PARAMETERS)
def test_op_keeps_its_parameters(library, name):
    positional, keywords = map(str.split, OP_PARAMETERS[name].split("*"))
    parameters = inspect.signature(getattr(library, name)).parameters
    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_documented_name_resolves(name):
    assert callable(pkgutil.resolve_name(name))


def test_result_types_keep_their_fields():
    assert focusops.Kept._fields == ("indices", "scores")
    assert focusops.Detections._fields == ("boxes", "scores", "labels", "indices", "counts")


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 saved the programs")
@pytest.mark.parametrize(
    ("name", "first_type"),
    [
        ("nms", focusops.Kept),
        ("box_iou", torch.Tensor),
        ("postprocess", focusops.Detections),
        ("spd_conv", torch.Tensor),
    ],
)
def test_saved_program_loads_and_matches_its_recorded_outputs(name, first_type):
    """Each file holds its example inputs, and the eager outputs of version 0.1.0 as JSON."""
    extra_files = {"expected.json": ""}
    program = torch.export.load(Path(__file__).parent / f"data/{name}.pt2", extra_files=extra_files)
    outputs = program.module()(*program.example_inputs[0])
    assert type(outputs[0]) is first_type
    tensors = torch.utils._pytree.tree_leaves(outputs)
    for actual, expected in zip(tensors, json.loads(extra_files["expected.json"]), strict=True):
        torch.testing.assert_close(actual, actual.new_tensor(expected))
