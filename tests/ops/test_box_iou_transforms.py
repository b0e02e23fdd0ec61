from functools import partial

import pytest
import torch

from focusops import box_iou, box_siou, reference, siou_loss

pytestmark = pytest.mark.unsanitized

FUNCTIONS = {
    "pairwise": box_siou,
    "aligned": partial(box_iou, aligned=True, box_format="xywh"),
    "loss": partial(siou_loss, box_format="cxcywh"),
    "mean": partial(siou_loss, reduction="mean"),
}
parametrize_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def make_box_pair(device, *shape):
    return tuple(
        torch.rand(*shape, 4, dtype=torch.float64, device=device).requires_grad_() for _ in "ab"
    )


@pytest.mark.parametrize("form", ["pairwise", "aligned", "loss", "sum", "mean"])
def test_compare_boxes_passes_opcheck(device, form):
    arguments = *make_box_pair(device, 5), "siou", form, "xyxy"
    torch.library.opcheck(torch.ops.focusops.compare_boxes.default, arguments)


@parametrize_function
def test_derivatives_pass_gradcheck_in_every_mode(device, function):
    assert torch.autograd.gradcheck(function, make_box_pair(device, 4), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, make_box_pair(device, 3), check_fwd_over_rev=True)


def test_create_graph_handles_one_tensor_passed_twice(device):
    boxes, _ = make_box_pair(device, 4)
    native, differentiable = (
        torch.autograd.grad(box_siou(boxes, boxes)[0, 1], boxes, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(differentiable, native)


@parametrize_function
def test_vmap_matches_loop(device, function):
    a, b = make_box_pair(device, 3, 5)
    mapped = torch.vmap(function, in_dims=(1, None))(a.transpose(0, 1), b[0])
    looped = torch.stack([function(boxes, b[0]) for boxes in a])
    torch.testing.assert_close(mapped, looped)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (a, b)) for x in (mapped, looped)))


def test_torch_func_matches_reference(device):
    a, b = make_box_pair(device, 3, 5)
    for transform in (torch.func.grad, torch.func.hessian):
        actual, expected = (
            torch.vmap(transform(partial(loss, reduction="sum")))(a, b)
            for loss in (siou_loss, reference.siou_loss)
        )
        torch.testing.assert_close(actual, expected)


class SimilarityModule(torch.nn.Module):
    def forward(self, a, b):
        return box_siou(a, b).sum() + siou_loss(a, b, "mean")


def test_box_iou_compiles_once_for_dynamic_sizes(device):
    torch.compiler.reset()
    compiled = torch.compile(SimilarityModule(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (5, 50):
            inputs = make_box_pair(device, 2, count)
            actual, expected = compiled(*inputs), SimilarityModule()(*inputs)
            torch.testing.assert_close(actual, expected)
            torch.testing.assert_close(
                *(torch.autograd.grad(x, inputs) for x in (actual, expected))
            )


@pytest.mark.parametrize("strict", [False, True])
def test_box_iou_exports_with_dynamic_sizes(device, strict):
    dynamic_shapes = [{0: torch.export.Dim("boxes")}] * 2
    program = torch.export.export(
        SimilarityModule(), make_box_pair(device, 5), dynamic_shapes=dynamic_shapes, strict=strict
    )
    inputs = make_box_pair(device, 9)
    torch.testing.assert_close(program.module()(*inputs), SimilarityModule()(*inputs))
