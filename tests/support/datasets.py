"""A generated COCO data set: one red and one blue square per image, on a dark background."""

import json
import random

from PIL import Image, ImageDraw

CATEGORIES = [{"id": 3, "name": "red"}, {"id": 17, "name": "blue"}]


def write_squares_dataset(directory, image_count=8, image_size=64):
    """Write the images and `labels.json` to `directory`, and return the path of the latter."""
    rng, images, annotations = random.Random(0), [], []
    for image_id in range(image_count):
        image = Image.new("RGB", (image_size, image_size), (40, 40, 40))
        for category, min_x in zip(rng.sample(CATEGORIES, 2), (2, image_size // 2), strict=True):
            size = rng.randrange(14, 22)
            x, y = min_x + rng.randrange(8), rng.randrange(image_size - size)
            ImageDraw.Draw(image).rectangle([x, y, x + size - 1, y + size - 1], category["name"])
            annotations.append(
                {"image_id": image_id, "category_id": category["id"], "bbox": [x, y, size, size]}
            )
        image.save(directory / f"{image_id}.png")
        images.append({"id": image_id, "file_name": f"{image_id}.png"})
    label_path = directory / "labels.json"
    label_path.write_text(
        json.dumps({"images": images, "categories": CATEGORIES, "annotations": annotations})
    )
    return label_path
