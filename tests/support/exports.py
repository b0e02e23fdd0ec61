"""Writes small data sets in the layouts of labeling tools."""

import json
import zlib

from PIL import Image

IMAGE_SIZE = 200, 100
# The box (80, 40, 120, 60) of class 1.
ROW = "1 0.5 0.5 0.2 0.2\n"
NAMES = "names: [boat, buoy]\n"


def write_files(directory, *image_names, files=()):
    """Write an image for each of `image_names`, and the text or JSON value of each of `files`."""
    for name in (*image_names, *files):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name in image_names:
        color = tuple(zlib.crc32(name.encode()).to_bytes(4)[:3])  # No image is a copy of another.
        Image.new("RGB", IMAGE_SIZE, color).save(directory / name)
    for name, value in dict(files).items():
        text = value if isinstance(value, str) else json.dumps(value)
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def write_yolo_splits(directory, images="images/{}", labels="labels/{}", splits=("train", "val")):
    """Write images a and b to the first split, and another image a to each other split."""
    for index, split in enumerate(splits):
        for stem in "a" if index else "ab":
            label_file = {f"{labels.format(split)}/{stem}.txt": ROW}
            write_files(directory, f"{images.format(split)}/{stem}.png", files=label_file)
    return directory


def make_coco(*file_names, **fields):
    """Return a COCO document with the box of `ROW` in each image. `fields` override its values."""
    annotation = {"category_id": 2, "bbox": [80, 40, 40, 20]} | fields
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "categories": [{"id": 1, "name": "boat"}, {"id": 2, "name": "buoy"}],
        "annotations": [annotation | {"image_id": index} for index in range(len(file_names))],
    }


def get_names(dataset, directory):
    return [sample.image_path.relative_to(directory).as_posix() for sample in dataset.samples]


def get_objects(dataset):
    """Return the class name and the rounded box of every object."""
    return [
        (list(dataset.classes)[annotation.label], tuple(map(round, annotation.box)))
        for sample in dataset.samples
        for annotation in sample.get_objects()
    ]
