"""The eval-mode interface of `Detector`."""

import pytest
import torch
from support.op_recorder import record_ops
from support.weights import make_seeded_state_dict

import focusops
from focusops import Detections, Suppression
from focusops.models import create, head, transforms

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def model():
    model = create("yolov5-n5", 2, image_size=64, max_detections=50).eval()
    model.load_state_dict(make_seeded_state_dict(model))
    return model.requires_grad_(False)


def test_boxes_are_in_pixels_of_original_image(model):
    shapes = (32, 64), (96, 192), (1, 7)
    small, large, thin = model([torch.full((3, *shape), 0.5) for shape in shapes])
    assert len(small["boxes"]) > 0
    torch.testing.assert_close(large["boxes"], 3 * small["boxes"], rtol=1e-3, atol=1e-3)
    assert (thin["boxes"] <= torch.tensor([7, 1, 7, 1])).all()


@pytest.mark.parametrize("size", [(64, 64), (50, 64), (100, 90)])
def test_make_batch_gives_same_pixels_for_tensor_list_and_single_images(model, size):
    images = torch.rand(3, 3, *size)
    expected = torch.cat([model.make_batch([image]).pixels for image in images])
    for batch in (model.make_batch(images), model.make_batch(list(images))):
        torch.testing.assert_close(batch.pixels, expected)
        assert batch.pixels.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_decode_levels_matches_formula(device, grad_mode):
    levels = [torch.randn(2, *size, 3, 7, device=device).half() for size in ((4, 6), (2, 3))]
    anchors = torch.rand(2, 3, 2, device=device) * 50
    grid = head.make_anchor_grid(32, 48, [8, 16], torch.device(device))
    with grad_mode():
        prediction = head.decode_levels(levels, grid, anchors)
    # The anchor at level 1, row 1, column 2, with the last size, is the last of all.
    sigmoids = levels[1][:, 1, 2, 2].float().sigmoid()
    centers = (2 * sigmoids[:, :2] - 0.5 + sigmoids.new_tensor([2, 1])) * 16
    sizes = anchors[1, 2] * (2 * sigmoids[:, 2:4]) ** 2
    assert prediction.shape == (2, 90, 7)
    torch.testing.assert_close(prediction[:, -1], torch.cat([centers, sizes, sigmoids[:, 4:]], 1))


def test_anchor_grid_cached_in_inference_mode_serves_autograd(model):
    batch = torch.rand(1, 3, 16, 48)
    with torch.inference_mode():
        expected = model.predict(batch)
    model.anchors *= 2
    prediction = model.predict(batch.requires_grad_())
    prediction.sum().backward()
    torch.testing.assert_close(prediction[..., 2:4], 2 * expected[..., 2:4].clone())


def test_rescale_detections_drops_boxes_in_padding_and_keeps_order(device):
    boxes = [[[40.0, 0, 50, 8], [-4, 2, 8, 10], [2, 20, 6, 30], [10, 4, 60, 12], [0, 0, 0, 0]]]
    columns = boxes, [[0.9, 0.8, 0.7, 0.6, 0]], [[0, 1, 2, 3, -1]], [[5, 6, 7, 8, -1]], [4]
    detections = Detections(*(torch.tensor(column, device=device) for column in columns))
    batch = transforms.ImageBatch(torch.empty(1, 3, 32, 64, device=device), [(8, 16)], [(16, 32)])
    actual = transforms.rescale_detections(detections, batch.make_box_transform())
    assert actual.boxes.tolist() == [[[0, 1, 4, 5], [5, 2, 16, 6], *[[0] * 4] * 3]]
    assert actual.scores[0].tolist() == pytest.approx([0.8, 0.6, 0, 0, 0])
    assert actual.labels.tolist() == [[1, 3, -1, -1, -1]]
    assert actual.indices.tolist() == [[6, 8, -1, -1, -1]]
    assert actual.counts.tolist() == [2]


@pytest.mark.parametrize("max_detections", [0, None])
def test_model_without_detections_returns_empty_tensors(model, max_detections):
    model.score_threshold, model.max_detections = 1, max_detections
    (result,) = model([torch.rand(3, 20, 20)])
    assert [tuple(tensor.shape) for tensor in result.values()] == [(0, 4), (0,), (0,)]


def test_auto_iou_threshold_is_one_half_for_hard_nms(model):
    images = torch.rand(1, 3, 64, 64)
    results = {}
    for iou_threshold in ("auto", 0.5, 0.3):
        model.suppression = Suppression("iou", "hard", iou_threshold=iou_threshold)
        results[iou_threshold] = model(images)[0]["scores"].tolist()
    assert results["auto"] == results[0.5] != results[0.3]


def test_vote_threshold_averages_boxes(model):
    images = torch.rand(1, 3, 64, 64)
    (unvoted,) = model(images)
    model.suppression = Suppression(vote_threshold=0.5)
    (voted,) = model(images)
    (expected,) = focusops.reference.postprocess(
        model.predict(images),
        layout="yolov5",
        num_classes=2,
        suppression=model.suppression,
        max_detections=50,
    ).unbind()
    torch.testing.assert_close(voted["boxes"], expected.boxes.clamp(0, 64))
    assert not torch.allclose(voted["boxes"], unvoted["boxes"])


@torch.no_grad()
def test_model_synchronizes_once_per_batch(model):
    with record_ops() as record:
        model([torch.rand(3, 40, 64 - index) for index in range(4)])
    assert record.synchronizations == ["tolist"]


@torch.no_grad()
@pytest.mark.parametrize("name", ["yolov5-n5", "focusdet"])
def test_launches_around_network_are_few_and_independent_of_batch_size(name):
    with torch.device("meta"):
        model = create(name, 2, image_size=64).eval()

    def record_detection(batch_size):
        images = list(torch.empty(batch_size, 3, 90, 100, device="meta"))
        levels = [
            torch.empty(batch_size, 64 // stride, 64 // stride, 3, 7, device="meta")
            for stride in model.strides
        ]
        grid = head.get_anchor_grid(model.make_batch(images).pixels, model.strides)
        with record_ops("meta") as record:
            batch = model.make_batch(images)
            detections = model.detect(head.decode_levels(levels, grid, model.anchors))
            transforms.rescale_detections(detections, batch.make_box_transform())
        return record

    record = record_detection(2)
    assert record == record_detection(16)
    assert len(record.kernels) <= 27
    assert (record.synchronizations, record.host_to_device_copy_count) == ([], 1)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([torch.zeros(3, 9, 9, dtype=torch.uint8)], r"floats in \[0, 1\], got torch.uint8"),
        ([torch.zeros(9, 9, 3)], r"shape \[3, H, W\], got \[9, 9, 3\]"),
        (torch.zeros(3, 9, 9), r"shape \[3, H, W\], got \[9, 9\]"),
        ([], "at least one image"),
    ],
)
def test_model_rejects_invalid_images(model, images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(images)
