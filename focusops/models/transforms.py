"""Scaling and padding of images into a batch, and the inverse mapping of its detections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from focusops._types import Detections
from focusops.models.transfer import copy_to_device

PADDING_VALUE = 0.45
Images = Sequence[Tensor] | Tensor
Size = tuple[int, int]  # (height, width)


class ImageBatch(NamedTuple):
    """The network's input, with the size of each image before and after scaling."""

    pixels: Tensor  # [B, 3, H, W], channels-last, padded at the bottom and right
    original_sizes: list[Size]
    scaled_sizes: list[Size]

    def get_box_scales(self) -> list[tuple[float, ...]]:
        """Return, for each image, the four factors that map its xyxy boxes into `pixels`."""
        return [
            (scaled[1] / original[1], scaled[0] / original[0]) * 2
            for scaled, original in zip(self.scaled_sizes, self.original_sizes, strict=True)
        ]

    def make_box_transform(self) -> Tensor:
        """Return the `transform` argument of `rescale_detections`, in one copy to the device."""
        max_corners = [(width, height) * 2 for height, width in self.original_sizes]
        min_corners = [(0,) * 4] * len(max_corners)
        dtype = torch.promote_types(self.pixels.dtype, torch.float32)
        rows = [self.get_box_scales(), min_corners, max_corners]
        transform = torch.tensor(rows, dtype=dtype, device="cpu")
        return copy_to_device(transform, self.pixels.device)[:, :, None]


def check_images(images: Images) -> list[Size]:
    """Raise an error unless `images` are `[3, H, W]` float tensors, and return their sizes."""
    if len(images) == 0:
        raise ValueError("images must contain at least one image")
    is_batched = isinstance(images, Tensor)
    sizes = []
    for image in images[:1] if is_batched else images:
        if not (isinstance(image, Tensor) and image.is_floating_point()):
            actual_type = getattr(image, "dtype", type(image).__name__)
            raise TypeError(f"images must be tensors of floats in [0, 1], got {actual_type}")
        if image.ndim != 3 or len(image) != 3 or image.numel() == 0:
            raise ValueError(f"images must each have shape [3, H, W], got {list(image.shape)}")
        sizes.append((image.shape[1], image.shape[2]))
    return sizes * len(images) if is_batched else sizes


def compute_scaled_size(size: Size, image_size: int | None) -> Size:
    """Return `size` scaled so that its longer side is `image_size`, unless that is None."""
    if image_size is None:
        return size
    height, width = (max(round(side * image_size / max(size)), 1) for side in size)
    return height, width


def compute_padded_size(sizes: Sequence[Size], stride: int) -> Size:
    """Return the smallest size that contains each of `sizes` and is a multiple of `stride`."""
    height, width = (max(size[dim] for size in sizes) + stride - 1 for dim in (0, 1))
    return height // stride * stride, width // stride * stride


def make_batch(
    images: Images, image_size: int | None, stride: int, dtype: torch.dtype
) -> ImageBatch:
    """Scale images, and pad them to a common size.

    Args:
        images: `[B, 3, H, W]`, or B tensors of shape `[3, H, W]` and any size.
        image_size: The length of each image's longer side after scaling, or None to keep it.
        stride: The padded height and width are multiples of this.
        dtype: The dtype of the batch.

    Returns:
        The batch, on the device of `images`.
    """
    original_sizes = check_images(images)
    scaled_sizes = [compute_scaled_size(size, image_size) for size in original_sizes]
    padded_size = compute_padded_size(scaled_sizes, stride)
    if isinstance(images, Tensor) and original_sizes[0] == scaled_sizes[0] == padded_size:
        pixels = images.to(dtype, memory_format=torch.channels_last)
        return ImageBatch(pixels, original_sizes, scaled_sizes)
    pixels = images[0].new_empty(len(images), *padded_size, 3, dtype=dtype).permute(0, 3, 1, 2)
    if any(size != padded_size for size in scaled_sizes):
        pixels.fill_(PADDING_VALUE)
    batch = ImageBatch(pixels, original_sizes, scaled_sizes)
    copy_images(batch, images)
    return batch


def copy_images(batch: ImageBatch, images: Images) -> None:
    """Scale `images` into `batch.pixels`. They must have the sizes in `batch.original_sizes`."""
    # Images of one size are processed together, so that the kernel count is independent of B.
    if isinstance(images, Tensor):
        groups = [images]
    elif len(images) > 1 and all(size == batch.original_sizes[0] for size in batch.original_sizes):
        groups = [torch.stack(list(images))]
    else:
        groups = [image[None] for image in images]
    for index, group in enumerate(groups):
        height, width = size = batch.scaled_sizes[index]
        if size != batch.original_sizes[index]:
            group = functional.interpolate(group.float(), size, mode="bilinear", antialias=True)
        batch.pixels[index : index + len(group), :, :height, :width] = group


def rescale_detections(detections: Detections, transform: Tensor) -> Detections:
    """Map detections from a batch's pixels to each image's, without synchronizing.

    Args:
        detections: Padded detections, in the pixels of an `ImageBatch`.
        transform: `[3, B, 1, 4]`, from `make_box_transform` of that batch.

    Returns:
        Padded detections, clipped to their images, without those that lay in the padding.
    """
    scales, min_corners, max_corners = transform
    boxes = (detections.boxes / scales).clamp(min_corners, max_corners)
    # The padding rows of `detections` have no area either, so they count as dropped.
    is_dropped = (boxes[..., 2:] <= boxes[..., :2]).any(dim=-1)
    is_padding, order = is_dropped.view(torch.uint8).sort(dim=1, stable=True)
    is_padding = is_padding.view(torch.bool)
    return Detections(
        boxes.gather(1, order[..., None].expand_as(boxes)).masked_fill_(is_padding[..., None], 0),
        detections.scores.gather(1, order).masked_fill_(is_padding, 0),
        detections.labels.gather(1, order).masked_fill_(is_padding, -1),
        detections.indices.gather(1, order).masked_fill_(is_padding, -1),
        is_dropped.shape[1] - is_dropped.sum(dim=1),
    )


def to_result_dicts(detections: Detections) -> list[dict[str, Tensor]]:
    """Return the unpadded `boxes`, `scores` and `labels` of each image. This synchronizes once."""
    boxes, scores, labels, _, counts = detections
    return [
        {"boxes": boxes[i, :count], "scores": scores[i, :count], "labels": labels[i, :count]}
        for i, count in enumerate(counts.tolist())
    ]
