import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.assertions import assert_bitwise_equal
from support.boxes import (
    SIOU_DEFAULTS,
    NmsInputs,
    load_real_images,
    make_clustered_boxes,
    nms_inputs,
    nms_options,
    stack_inputs,
)
from support.replay import assert_valid_nms_result

import focusops
from focusops import Kept, reference, soft_nms


@given(inputs=nms_inputs(), options=nms_options)
def test_soft_nms_matches_greedy_replay(backend, inputs, options):
    assert_valid_nms_result(soft_nms(*inputs.to(backend), **options), inputs, options)


@given(inputs=nms_inputs(100), options=nms_options)
def test_reference_matches_greedy_replay(inputs, options):
    assert_valid_nms_result(reference.soft_nms(*inputs, **options), inputs, options)


@pytest.mark.parametrize(
    "corrupt_result",
    [
        lambda kept: Kept(kept.indices[1:], kept.scores[1:]),
        lambda kept: Kept(kept.indices[:-1], kept.scores[:-1]),
        lambda kept: Kept(kept.indices, kept.scores * 0.9999),
        lambda kept: Kept(kept.indices.flip(0), kept.scores),
    ],
)
def test_replay_rejects_corrupted_results(corrupt_result):
    inputs = make_clustered_boxes(100)
    with pytest.raises(AssertionError):
        assert_valid_nms_result(
            corrupt_result(focusops.siou_soft_nms(*inputs)), inputs, SIOU_DEFAULTS
        )


@given(seed=st.integers(0, 2**16), options=nms_options)
def test_float64_matches_reference(device, seed, options):
    inputs = make_clustered_boxes(150, seed=seed, dtype=torch.float64)
    options = options | {"score_threshold": max(options["score_threshold"], 0.001)}
    kept, expected = soft_nms(*inputs.to(device), **options), reference.soft_nms(*inputs, **options)
    assert kept.indices.tolist() == expected.indices.tolist()
    torch.testing.assert_close(kept.scores.cpu(), expected.scores, rtol=1e-11, atol=0)


@given(inputs=nms_inputs(6000), options=nms_options)
def test_result_is_independent_of_instruction_set_and_thread_count(inputs, options):
    torch.set_num_threads(1)
    expected = soft_nms(*inputs, **options)
    for thread_count, name in enumerate(focusops.instruction_sets(), start=2):
        torch.set_num_threads(thread_count)
        focusops.select_instruction_set(name)
        assert_bitwise_equal(soft_nms(*inputs, **options), expected)


@given(inputs=nms_inputs(1500), options=nms_options)
def test_soft_nms_is_deterministic(device, inputs, options):
    assert_bitwise_equal(
        soft_nms(*inputs.to(device), **options), soft_nms(*inputs.to(device), **options)
    )


@given(inputs=nms_inputs(), options=nms_options)
def test_scores_never_increase_and_inputs_are_not_mutated(device, inputs, options):
    inputs = inputs.to(device)
    originals = [tensor.clone() for tensor in inputs[:2]]
    kept = soft_nms(*inputs, **options)
    assert (kept.scores <= inputs.scores[kept.indices]).all()
    torch.testing.assert_close(list(inputs[:2]), originals, rtol=0, atol=0, equal_nan=True)


@given(inputs=nms_inputs().filter(lambda inputs: inputs.labels is not None), options=nms_options)
def test_labels_are_independent(device, inputs, options):
    boxes, scores, labels = inputs.to(device)
    options = options | {"max_detections": None}
    joint_result = soft_nms(boxes, scores, labels, **options)
    for label in labels.unique()[:3]:
        rows, has_label = (labels == label).nonzero()[:, 0], labels[joint_result.indices] == label
        label_result = soft_nms(boxes[rows], scores[rows], **options)
        assert_bitwise_equal(
            Kept(rows[label_result.indices], label_result.scores),
            Kept(*(tensor[has_label] for tensor in joint_result)),
        )


@given(inputs=nms_inputs(6000), options=nms_options, max_detections=st.integers(0, 400))
def test_max_detections_gives_prefix_of_full_result(device, inputs, options, max_detections):
    unlimited = soft_nms(*inputs.to(device), **options | {"max_detections": None})
    limited = soft_nms(*inputs.to(device), **options | {"max_detections": max_detections})
    assert_bitwise_equal(
        limited, Kept(unlimited.indices[:max_detections], unlimited.scores[:max_detections])
    )


@given(inputs=nms_inputs(), options=nms_options, power=st.integers(-20, 20))
def test_result_is_invariant_to_power_of_two_scaling(device, inputs, options, power):
    boxes, scores, labels = inputs.to(device)
    scaled = soft_nms(boxes * 2.0**power, scores, labels, **options)
    assert_bitwise_equal(scaled, soft_nms(boxes, scores, labels, **options))


@given(batch_size=st.integers(1, 5), count=st.integers(0, 300), options=nms_options)
def test_batched_soft_nms_matches_per_image(device, batch_size, count, options):
    images = [make_clustered_boxes(count, seed=seed).to(device) for seed in range(batch_size)]
    images[0].scores[count // 2 :] = -torch.inf
    kept = soft_nms(*stack_inputs(images), **options)
    padded_count = count if options["max_detections"] is None else options["max_detections"]
    assert kept.indices.shape == kept.scores.shape == (batch_size, padded_count)
    assert (kept.scores[kept.indices == -1] == 0).all()
    for image, image_inputs in zip(kept.unbind(), images, strict=True):
        assert_bitwise_equal(image, soft_nms(*image_inputs, **options))


@given(seed=st.integers(0, 2**16), threshold=st.floats(0.05, 0.95))
def test_hard_nms_matches_torchvision(device, seed, threshold):
    ops = pytest.importorskip("torchvision.ops")
    boxes, scores, labels = make_clustered_boxes(300, seed=seed)
    is_unambiguous = ((ops.box_iou(boxes, boxes) - threshold).abs() > 1e-3).all(1)
    boxes, scores, labels = inputs = NmsInputs(
        boxes[is_unambiguous], scores[is_unambiguous] - 0.5, labels[is_unambiguous]
    )
    device_inputs = inputs.to(device)
    expected = ops.nms(boxes, scores, threshold)
    assert focusops.nms(*device_inputs[:2], threshold).tolist() == expected.tolist()
    expected = ops.batched_nms(boxes, scores, labels, threshold)
    assert focusops.batched_nms(*device_inputs, threshold).tolist() == expected.tolist()


@pytest.mark.parametrize("max_detections", [300, None])
@pytest.mark.parametrize("method", ["gaussian", "hard"])
def test_detector_outputs_match_greedy_replay(request, device, method, max_detections):
    options = SIOU_DEFAULTS | {"method": method, "max_detections": max_detections}
    for inputs in load_real_images(request, image_count=1):
        assert_valid_nms_result(soft_nms(*inputs.to(device), **options), inputs, options)
