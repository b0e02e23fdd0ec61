from pathlib import Path

import pytest
import torch
from PIL import Image

from focusops.data.images import read_image
from focusops.data.prefetch import MAX_THREAD_COUNT, map_in_threads
from focusops.errors import InputError
from focusops.models import create
from focusops.training import batching

pytestmark = pytest.mark.unsanitized


def test_group_images_separates_input_sizes_and_bounds_pending_images():
    with torch.device("meta"):
        model = create("yolov5-n5", 1)
    pending_ids = set()

    def generate_images():
        for image_id in range(60):
            pending_ids.add(image_id)
            yield batching.LoadedImage(image_id, Image.new("1", (9, 8 * (1 + image_id % 20))), None)

    grouped_ids = []
    for group in batching.group_images(model, generate_images(), batch_size=3):
        assert len(group) <= 3
        assert len({batching.get_input_size(model, image.image.size) for image in group}) == 1
        assert len(pending_ids) <= 3 * batching.MAX_PENDING_BATCH_COUNT + 1
        grouped_ids += [image.image_id for image in group]
        pending_ids.difference_update(grouped_ids)
    assert sorted(grouped_ids) == list(range(60))


def test_map_in_threads_is_ordered_lazy_and_propagates_errors():
    items = iter(range(1000))
    results = map_in_threads(str, items)
    assert [next(results), next(results)] == ["0", "1"]
    assert 2 < next(items) <= 2 * MAX_THREAD_COUNT + 2
    results.close()
    with pytest.raises(InputError, match=r"missing\.png"):
        list(map_in_threads(read_image, [Path("missing.png")]))
