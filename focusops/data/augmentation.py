"""Training augmentation: mosaic, scaling, translation, color jitter and horizontal flip."""

import random
from itertools import pairwise, product
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional

from focusops.data.annotations import Sample
from focusops.data.bit_depth import PixelRange
from focusops.data.images import read_image
from focusops.models.transforms import PADDING_VALUE

# A clipped box is dropped if a side is shorter than this, in pixels.
MIN_BOX_SIDE = 2
# A clipped box is dropped unless it keeps more than this fraction of its area.
MIN_VISIBLE_FRACTION = 0.25
# How far an image may be translated past a mosaic cell's edge, as a fraction of the cell's size.
TRANSLATION_JITTER = 0.1
# The label of an ignore region's row. Objectness has no class, so neither has the region.
IGNORE_LABEL = -1


class Batch(NamedTuple):
    """A training batch, packed for transfer from a loader process.

    Each tensor that a worker sends holds a file descriptor open, so there are only three.
    """

    images: Tensor  # [B, 3, H, W], uint8
    objects: Tensor  # [N, 5]: the xyxy box and the label of each object, in image order
    object_counts: list[int]  # [B]
    ignore_regions: Tensor | None = None  # [M, 4], xyxy, in image order
    region_counts: list[int] | None = None  # [B]


def collate_batch(samples: list[tuple[Tensor, Tensor]]) -> Batch:
    """Pack `samples`, which are items of an `AugmentedDataset`, into a `Batch`."""
    images, all_rows = zip(*samples, strict=True)
    objects = [rows[rows[:, 4] != IGNORE_LABEL] for rows in all_rows]
    regions = [rows[rows[:, 4] == IGNORE_LABEL, :4] for rows in all_rows]
    return Batch(
        torch.stack(images),
        torch.cat(objects),
        list(map(len, objects)),
        torch.cat(regions),
        list(map(len, regions)),
    )


class AugmentedDataset(torch.utils.data.Dataset):
    """Randomly augmented square crops of labeled images.

    An item depends only on `seed`, `epoch` and its index, so a resumed run gets the same items.

    Args:
        samples: The labeled images.
        image_size: The length of each image's longer side, before random scaling.
        crop_size: The side of each output image.
        mosaic_probability: The probability that an item is a mosaic of four images.
        seed: Seeds every random choice.
        pixel_range: As in `read_image`.
    """

    def __init__(
        self,
        samples: list[Sample],
        image_size: int,
        crop_size: int,
        mosaic_probability: float,
        seed: int,
        pixel_range: PixelRange = None,
    ) -> None:
        self.samples = samples
        self.image_size, self.crop_size = image_size, crop_size
        self.mosaic_probability = mosaic_probability
        self.seed, self.epoch = seed, 0
        self.pixel_range = pixel_range

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """Return a uint8 `[3, H, W]` image, and `[N, 5]` rows of xyxy box and label."""
        rng, size = random.Random(f"{self.seed} {self.epoch} {index}"), self.crop_size
        is_mosaic = rng.random() < self.mosaic_probability
        # Both splits are always drawn, so that `is_mosaic` does not shift the random sequence.
        splits = [round(size * rng.uniform(0.25, 0.75)) for _ in range(2)]
        x_edges, y_edges = ([0, split, size] if is_mosaic else [0, size] for split in splits)
        mosaic_cells = product(pairwise(x_edges), pairwise(y_edges))
        samples = [self.samples[index], *rng.choices(self.samples, k=3 if is_mosaic else 0)]
        rng.shuffle(samples)
        canvas = Image.new("RGB", (size, size), (round(255 * PADDING_VALUE),) * 3)
        objects = torch.cat(
            [
                self._paste_sample(canvas, sample, mosaic_cell, rng)
                for sample, mosaic_cell in zip(samples, mosaic_cells, strict=True)
            ]
        )

        canvas = functional.adjust_hue(canvas, rng.uniform(-0.015, 0.015))
        canvas = functional.adjust_saturation(canvas, rng.uniform(0.3, 1.7))
        canvas = functional.adjust_brightness(canvas, rng.uniform(0.6, 1.4))
        if rng.random() < 0.5:
            canvas = functional.horizontal_flip(canvas)
            objects[:, [0, 2]] = size - objects[:, [2, 0]]
        return functional.pil_to_tensor(canvas), objects

    def _paste_sample(
        self,
        canvas: Image.Image,
        sample: Sample,
        mosaic_cell: tuple[tuple[int, int], ...],
        rng: random.Random,
    ) -> Tensor:
        """Paste `sample` into `canvas` within the x and y ranges of `mosaic_cell`.

        Returns `[N, 5]` rows of xyxy box and label for the visible objects and ignore regions.
        """
        scale = self.image_size / max(sample.image_size) * rng.uniform(0.5, 1.5)
        rows = [[*annotation.box, annotation.label] for annotation in sample.get_objects()]
        regions = [[*x.box, IGNORE_LABEL] for x in sample.annotations if x.is_ignored]
        objects = torch.tensor(rows + regions).view(-1, 5).float()
        # A small cell of a large image rarely contains an object by chance, so half of the cells
        # are positioned on one.
        focus_box = (
            rng.choice(objects[: len(rows)].tolist()) if rows and rng.random() < 0.5 else None
        )
        offsets, starts, ends = [], [], []
        for axis, (cell_start, cell_end) in enumerate(mosaic_cell):
            length = int(sample.image_size[axis] * scale)
            center = (focus_box[axis] + focus_box[axis + 2]) / 2 * scale if focus_box else None
            offset = _draw_offset(cell_start, cell_end, length, center, rng)
            offsets.append(offset)
            starts.append(max(cell_start, offset))
            ends.append(min(cell_end, offset + length))
        paste_size = ends[0] - starts[0], ends[1] - starts[1]
        if min(paste_size) <= 0:
            return objects[:0]

        left, top, right, bottom = (
            (edge - offset) / scale for edge, offset in zip(starts + ends, offsets * 2, strict=True)
        )
        source_box = left, top, min(right, sample.image_size[0]), min(bottom, sample.image_size[1])
        image = read_image(sample.image_path, self.pixel_range)
        crop = image.resize(paste_size, Image.Resampling.BILINEAR, source_box)
        canvas.paste(crop, (starts[0], starts[1]))

        boxes = objects[:, :4] * scale + torch.tensor(offsets * 2)
        objects[:, :4] = boxes.clamp(torch.tensor(starts * 2), torch.tensor(ends * 2))
        clipped_sizes = objects[:, 2:4] - objects[:, :2]
        min_areas = MIN_VISIBLE_FRACTION * (boxes[:, 2:] - boxes[:, :2]).prod(1)
        is_visible = (clipped_sizes >= MIN_BOX_SIDE).all(1) & (clipped_sizes.prod(1) > min_areas)
        # Any visible part of an ignore region remains one.
        is_visible[len(rows) :] = (clipped_sizes[len(rows) :] > 0).all(1)
        return objects[is_visible]


def _draw_offset(
    cell_start: int, cell_end: int, length: int, focus_center: float | None, rng: random.Random
) -> int:
    """Draw the canvas coordinate, along one axis, at which an image of `length` pixels starts.

    If `focus_center` is given, that coordinate of the image lands inside the cell.
    """
    jitter = TRANSLATION_JITTER * (cell_end - cell_start)
    low, high = sorted((cell_start, cell_end - length))
    min_offset, max_offset = low - jitter, high + jitter
    offset = rng.uniform(min_offset, max_offset)
    if focus_center is not None:
        offset = rng.uniform(cell_start + jitter, cell_end - jitter) - focus_center
        offset = min(max(offset, min_offset), max_offset)
    return round(offset)
