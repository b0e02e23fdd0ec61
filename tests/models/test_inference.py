import gc
import warnings
from collections import Counter

import pytest
import torch
from support.op_recorder import detect_cuda_synchronization, record_ops
from support.weights import make_seeded_state_dict

from focusops import Suppression
from focusops.models import capture_graph, create, prepare_for_inference

pytestmark = pytest.mark.unsanitized


def make_model(name, **options):
    model = create(name, 3, **options).eval()
    model.load_state_dict(make_seeded_state_dict(model))
    return model


@torch.no_grad()
def test_prepared_float16_model_approximates_float32(device):
    model = make_model("yolov5-n5").to(device)
    model.anchors += 0.001  # float16 would round these.
    images = torch.rand(2, 3, 64, 64, device=device)
    prepared = prepare_for_inference(model, torch.float16)
    batch = prepared.make_batch(images).pixels
    assert (batch.dtype, model.make_batch(images).pixels.dtype) == (torch.float16, torch.float32)
    assert prepared.anchors.equal(model.anchors)
    torch.testing.assert_close(prepared.predict(batch), model.predict(images), rtol=0.02, atol=0.05)


@torch.no_grad()
def test_fused_network_has_no_activation_normalization_or_layout_pass():
    model = prepare_for_inference(create("focusdet", 3))
    batch = model.make_batch(torch.rand(2, 3, 64, 96)).pixels
    with record_ops() as record:
        model.head(model.network(batch))
    counts = Counter(record.kernels)
    del counts["constant_pad_nd"], counts["maximum"]  # These are the CPU's max pooling.
    # The attention block adds an attention kernel, a depthwise convolution and a sum.
    assert counts.total() == 65 + 7 + 12 + 4 + 3
    assert [counts[name] for name in ("spd_conv2d", "add_", "copy_", "cat")] == [65, 7, 12, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "on a CUDA device, got cpu"), ({"max_detections": None}, "max_detections .* got None")],
)
def test_capture_graph_rejects_unsupported_model(options, message):
    with pytest.raises(ValueError, match=message):
        capture_graph(create("yolov5-n5", 1, **options), torch.rand(1, 3, 32, 32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "sizes", "options"),
    [
        ("focusdet", torch.float16, [(128, 160)] * 2, {}),
        ("yolov5-n5", None, [(70, 100), (50, 20)], {"image_size": 64}),
        ("yolov5-n5", torch.float16, [(64, 64)], {"suppression": Suppression(vote_threshold=0.5)}),
    ],
)
@torch.no_grad()
@pytest.mark.filterwarnings("error:.*has not been autotuned")
def test_graph_replay_matches_eager_model(name, dtype, sizes, options):
    def make_images():
        return [torch.rand(3, *size, device="cuda") for size in sizes]

    model = make_model(name, **options).cuda()
    with torch.inference_mode():
        detector = capture_graph(model, make_images(), dtype=dtype)
    gc.collect()
    torch.cuda.empty_cache()
    inputs = make_images(), make_images()
    with detect_cuda_synchronization():
        outputs = [detector(images) for images in inputs]
    assert not outputs[0].scores.equal(outputs[1].scores)

    eager_model = prepare_for_inference(model, dtype)
    for images, detections in zip(inputs, outputs, strict=True):
        actual = [
            {"boxes": result.boxes, "scores": result.scores, "labels": result.labels}
            for result in detections.unbind()
        ]
        assert all(len(result["boxes"]) for result in actual)
        torch.testing.assert_close(actual, eager_model(images))
    with pytest.raises(ValueError, match="sizes that the graph was captured with"):
        detector(torch.rand(1, 3, 32, 32, device="cuda"))
    with pytest.raises(ValueError, match="images must be on cuda:0, got cpu"):
        detector([image.cpu() for image in inputs[0]])


@pytest.mark.gpu
@torch.no_grad()
def test_eager_model_synchronizes_once_on_cuda():
    model = prepare_for_inference(make_model("yolov5-n5", image_size=64).cuda(), torch.float16)
    images = [torch.rand(3, 40, 70 + index, device="cuda") for index in range(4)]
    model(images)  # The first call autotunes the convolutions.
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        detect_cuda_synchronization("warn"),
    ):
        model(images)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
