import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.boxes import make_clustered_boxes, make_strided

import focusops
from focusops import _extension, box_iou, box_siou, reference, siou_loss
from focusops._ops.box_iou import _backward_op
from focusops._tensor_utils import to_xyxy
from focusops.reference.box_iou import compute_similarity

BOX = [0.0, 0, 10, 10]
counts = st.integers(0, 20) | st.integers(0, 300)
formats = st.sampled_from(["xyxy", "xywh", "cxcywh"])


@st.composite
def box_lists(draw, count):
    """Coordinates on a grid give ties, touching edges and zero areas. All are exact in float32."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    steps = draw(st.sampled_from([4, 4096]))
    boxes = torch.randint(-steps, steps, (count, 4), generator=generator) * (64 / steps)
    return make_strided(boxes) if draw(st.booleans()) else boxes


@st.composite
def box_iou_calls(draw):
    name = draw(st.sampled_from(["box_siou", "box_iou", "siou_loss"]))
    options = {"box_format": draw(formats)}
    if name == "siou_loss":
        options["reduction"] = draw(st.sampled_from(["none", "mean", "sum"]))
    else:
        options["aligned"] = draw(st.booleans())
    n = draw(counts)
    m = n if options.get("aligned", True) else draw(counts)
    return name, draw(box_lists(n)), draw(box_lists(m)), options


def compute_values_and_gradients(function, a, b, **options):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    values = function(a, b, **options)
    weights = torch.arange(values.numel()).view(values.shape).cos().to(values)
    return [x.cpu().double() for x in (values, *torch.autograd.grad(values, (a, b), weights))]


@given(call=box_iou_calls(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_values_and_gradients_match_reference(backend, call, dtype):
    name, a, b, options = call
    actual = compute_values_and_gradients(
        getattr(focusops, name), a.to(backend, dtype), b.to(backend, dtype), **options
    )
    expected = compute_values_and_gradients(
        getattr(reference, name), a.double(), b.double(), **options
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    is_sum = options.get("reduction") == "sum"
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=tolerance * is_sum)
    torch.testing.assert_close(actual[1:], expected[1:], atol=tolerance, rtol=tolerance)


@given(a=counts.flatmap(box_lists), b=counts.flatmap(box_lists), power=st.integers(-20, 20))
def test_box_siou_is_symmetric_bounded_and_invariant(device, a, b, power):
    a, b = a.to(device), b.to(device)
    values = box_siou(a, b)
    assert torch.equal(values, box_siou(b, a).T)
    assert (values <= box_iou(a, b)).all()
    assert torch.equal(values, box_siou(a * 2.0**power, b * 2.0**power))
    assert torch.equal(values, box_siou(a + 1000, b + 1000))


@pytest.mark.parametrize(("n", "m"), [(300, 4500), (1300, 20), (1, 9000), (9000, 2)])
def test_large_shapes_are_independent_of_thread_count(device, n, m):
    a, b = (
        make_clustered_boxes(n).boxes.to(device),
        make_clustered_boxes(m, seed=1).boxes.to(device),
    )
    torch.set_num_threads(1)
    single_threaded = compute_values_and_gradients(box_siou, a, b)
    torch.set_num_threads(3)
    torch.testing.assert_close(
        compute_values_and_gradients(box_siou, a, b), single_threaded, rtol=0, atol=0
    )
    expected = compute_values_and_gradients(reference.box_siou, a.double(), b.double())
    torch.testing.assert_close(single_threaded, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("library", [focusops, reference])
def test_box_siou_matches_known_values(device, library):
    a = torch.tensor([BOX], device=device)
    other_boxes = [BOX, [2, 0, 12, 10], [2, 2, 12, 12], [1, 2, 15, 10], [100, 0, 110, 10]]
    expected = [1, 0.639646, 0.443193, 0.477657, -0.404252]
    assert library.box_siou(a, a.new_tensor(other_boxes))[0].tolist() == pytest.approx(
        expected, abs=1e-6
    )
    shifted_boxes = [[2, 2, 8, 8], BOX, *([x, 0, x + 10, 10] for x in (10, 20, 100))]
    for dtype in (torch.float32, torch.float16):
        losses = library.siou_loss(a.to(dtype), a.new_tensor(shifted_boxes, dtype=dtype)).tolist()
        assert losses == pytest.approx([0.651813, 0, 1.1967, 1.2944, 1.4043], abs=5e-5)
    assert library.box_iou(a * 0, a * 0).item() == 0
    assert library.siou_loss(a[:0], a[:0], "mean").item() == 0


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.half, 30), (torch.bfloat16, 1), (torch.float32, 1e-7), (torch.float32, 5e7)],
)
def test_degenerate_boxes_have_finite_gradients(backend, dtype, scale):
    shapes = [BOX, [2, 2, 8, 8], [10, 0, 20, 10], [5, 5, 5, 5], [0, 0, 0, 0], [5, 0, 5, 10]]
    boxes = (torch.tensor(shapes) * scale).to(backend, dtype)
    assert all(
        tensor.isfinite().all() for tensor in compute_values_and_gradients(box_siou, boxes, boxes)
    )


@pytest.mark.parametrize("library", [focusops, reference])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_box_gives_nan_only_in_its_entries(device, library, value):
    a, b = make_clustered_boxes(5).boxes.to(device), make_clustered_boxes(40).boxes.to(device)
    a[2, 1] = value
    values, grad_a, grad_b = compute_values_and_gradients(library.box_siou, a, b)
    is_invalid_row = (torch.arange(5) == 2)[:, None]
    assert torch.equal(values.isnan(), is_invalid_row.expand(5, 40))
    assert torch.equal(grad_a.isnan(), is_invalid_row.expand(5, 4))
    assert grad_b.isfinite().all()


def test_siou_loss_converges_from_disjoint_boxes(device):
    target = torch.tensor([[5.0, 3, 2, 1]], device=device)
    raw = torch.zeros(1, 4, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([raw])
    for step in range(600):
        box = torch.cat([raw[:, :2], raw[:, 2:].exp()], dim=1)
        optimizer.param_groups[0]["lr"] = 0.2 * 0.99**step
        optimizer.zero_grad()
        siou_loss(box, target, "sum", box_format="cxcywh").backward()
        optimizer.step()
    torch.testing.assert_close(box, target, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("shape1", "shape2", "aligned"),
    [
        ((2, 1, 5), (3, 7), False),
        ((5,), (2, 7), False),
        ((0, 5), (1, 7), False),
        ((2, 0), (2, 7), False),
        ((2, 5), (5,), True),
        ((), (), True),
    ],
)
def test_leading_dimensions_broadcast(device, shape1, shape2, aligned):
    a, b = torch.rand(*shape1, 4, device=device), torch.rand(*shape2, 4, device=device)
    broadcast_boxes = (a, b) if aligned else (a[..., :, None, :], b[..., None, :, :])
    values = box_siou(a, b, aligned=aligned)
    torch.testing.assert_close(
        values,
        compute_similarity(*(to_xyxy(x, "xyxy") for x in broadcast_boxes), "siou"),
    )
    actual, expected = (
        compute_values_and_gradients(f, a.double(), b.double(), aligned=aligned)
        for f in (box_siou, reference.box_siou)
    )
    torch.testing.assert_close(actual, expected)


def test_box_siou_uses_float32_for_integers_and_under_autocast(device):
    boxes = make_clustered_boxes(20).boxes.round()
    expected = box_siou(boxes, boxes).numpy()
    np.testing.assert_array_equal(box_siou(boxes.numpy().astype(np.int16), boxes.numpy()), expected)
    with torch.autocast(device):
        assert box_siou(boxes.to(device).bfloat16(), boxes.to(device)).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: box_siou(x[0], x), r"boxes1 must have shape \[..., N, 4\], got \[4\]"),
        (lambda x: box_iou(x, x[:, :3]), r"boxes2 must have shape.*got \[6, 3\]"),
        (lambda x: siou_loss(x, x[:5]), r"must broadcast.*\[6, 4\] and \[5, 4\]"),
        (lambda x: siou_loss(x, x, "max"), "reduction must be one of"),
        (lambda x: box_iou(x, x, box_format="yx"), "box_format must be one of"),
        (lambda x: torch.ops.focusops.compare_boxes(x, x[:5], "iou", "loss", "xyxy"), "match"),
        (lambda x: torch.ops.focusops.compare_boxes(x, x.double(), "iou", "sum", "xyxy"), "dtype"),
        (lambda x: torch.ops.focusops.compare_boxes(x, x, "ios", "sum", "xyxy"), "metric"),
        (
            lambda x: _extension.call_op(_backward_op, x, x, x, "iou", "sum", "xyxy"),
            "(upstream|grad_output) must have",
        ),
    ],
)
def test_box_iou_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(6, 4))


@pytest.mark.large
def test_output_size_may_exceed_int32(device):
    a, b = (
        make_clustered_boxes(46_400).boxes.to(device),
        make_clustered_boxes(46_400, seed=1).boxes.to(device),
    )
    assert torch.equal(box_siou(a, b)[-3:], box_siou(a[-3:], b))
