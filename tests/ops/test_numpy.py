"""Most NumPy inputs bypass torch. Their results must equal those of tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.boxes import make_clustered_boxes, nms_inputs, nms_options

import focusops


def make_misaligned(array):
    return np.frombuffer(b"0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def swap_byte_order(array):
    return array.astype(array.dtype.newbyteorder())


layouts = st.sampled_from([np.array] * 4 + [np.asfortranarray, make_misaligned, swap_byte_order])


def draw_arrays(data, *tensors):
    return [None if t is None else data.draw(layouts)(t.numpy()) for t in tensors]


def assert_array_equals_tensor(array, tensor):
    np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


@given(inputs=nms_inputs(), options=nms_options, data=st.data())
def test_soft_nms_matches_tensor_result(inputs, options, data):
    actual = focusops.soft_nms(*draw_arrays(data, *inputs), **options)
    expected = focusops.soft_nms(*inputs, **options)
    assert_array_equals_tensor(actual.indices, expected.indices)
    assert_array_equals_tensor(actual.scores, expected.scores)


@given(
    inputs1=nms_inputs(60),
    inputs2=nms_inputs(60),
    function=st.sampled_from([focusops.box_siou, focusops.box_iou]),
    box_format=st.sampled_from(["xyxy", "xywh", "cxcywh"]),
    data=st.data(),
)
def test_box_iou_matches_tensor_result(inputs1, inputs2, function, box_format, data):
    actual = function(*draw_arrays(data, inputs1.boxes, inputs2.boxes), box_format=box_format)
    assert_array_equals_tensor(
        actual, function(inputs1.boxes, inputs2.boxes, box_format=box_format)
    )


def test_float64_scores_promote_float32_boxes():
    boxes, scores, _ = make_clustered_boxes(50)
    actual = focusops.siou_soft_nms(boxes.numpy(), scores.double().numpy())
    assert actual.scores.dtype == np.float64
    assert_array_equals_tensor(actual.scores, focusops.siou_soft_nms(boxes, scores.double()).scores)


@pytest.mark.parametrize("truncated_index", range(3))
def test_soft_nms_rejects_mismatched_lengths(truncated_index):
    arrays = [tensor.numpy() for tensor in make_clustered_boxes(10)]
    arrays[truncated_index] = arrays[truncated_index][:9]
    with pytest.raises(ValueError, match="must have shape"):
        focusops.siou_soft_nms(*arrays)
