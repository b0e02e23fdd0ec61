import numpy as np
import pytest
from PIL import Image

from focusops.data.annotations import Annotation, Sample
from focusops.data.augmentation import AugmentedDataset, collate_batch

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize("mosaic_probability", [0, 1])
def test_augmented_boxes_cover_their_objects(tmp_path, mosaic_probability):
    pixels = np.zeros((90, 160), np.uint8)
    pixels[20:60, 100:150] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", (160, 90), [Annotation((100, 20, 150, 60), 1)])
    dataset = AugmentedDataset([sample] * 20, 128, 96, mosaic_probability, seed=0)
    box_interiors = [
        image[:, y1 + 2 : y2 - 1, x1 + 2 : x2 - 1]
        for image, objects in map(dataset.__getitem__, range(20))
        for x1, y1, x2, y2, _ in objects.long().tolist()
    ]
    assert len(box_interiors) >= 15
    assert all((interior > 0.55 * 255).all() for interior in box_interiors)


def test_ignore_regions_cover_their_pixels_and_are_not_objects(tmp_path):
    Image.new("L", (160, 90), 0).save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", (160, 90), [Annotation((0, 0, 160, 90), 1, True)])
    dataset = AugmentedDataset([sample] * 8, 256, 96, 1, seed=0)
    batch = collate_batch([dataset[index] for index in range(8)])
    assert batch.object_counts == [0] * 8
    all_regions = batch.ignore_regions.long().split(batch.region_counts)
    for image, regions in zip(batch.images, all_regions, strict=True):
        is_covered = np.zeros((96, 96), bool)
        for x1, y1, x2, y2 in regions.tolist():
            is_covered[y1:y2, x1:x2] = True
        assert (is_covered == (image[0] == 0).numpy()).all()
