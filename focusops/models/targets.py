"""Validation and packing of training targets, without host synchronization."""

from bisect import bisect_right
from collections import deque
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from focusops.models.transfer import copy_to_device
from focusops.models.transforms import ImageBatch

Targets = list[dict[str, Tensor]]


class GroundTruth(NamedTuple):
    """All N objects of a batch, on the batch's device."""

    boxes: Tensor  # [N, 4], xyxy in the batch's pixels. An invalid object has a box of zeros.
    labels: Tensor  # [N]
    image_indices: Tensor  # [N]
    is_valid: Tensor | None  # A scalar, or None if the host has already checked the values.
    ignore_regions: "GroundTruth | None" = None  # Their labels are 0.


class TargetPacker:
    """Packs targets into a `GroundTruth`, and checks their values on the host.

    Reading a CUDA tensor would synchronize. So CUDA targets are copied to the host asynchronously,
    and `raise_pending_error` checks them once the copy is complete.
    """

    def __init__(self) -> None:
        self._pending_checks: deque[tuple[torch.cuda.Event, Tensor, list[int], int]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # CUDA events cannot be copied or pickled.

    def pack_targets(
        self, targets: Targets | None, batch: ImageBatch, class_count: int
    ) -> GroundTruth:
        """Concatenate and scale the targets, with a fixed number of kernels.

        Args:
            targets: The `boxes`, `labels` and optional `ignore_regions` of each image, on the CPU
                or on the batch's device.
            batch: The images that `targets` describe.
            class_count: Labels must lie in `[0, class_count)`.

        Returns:
            The objects of all images.

        Raises:
            ValueError: A shape is wrong, or a value is invalid and is not on a CUDA device.
        """
        image_count = len(batch.original_sizes)
        if targets is None or len(targets) != image_count:
            raise ValueError(
                f"in training mode, targets must contain a dict of boxes and labels for each of "
                f"the {image_count} images, got {None if targets is None else len(targets)}"
            )
        objects = self._pack_rows(*_concat_targets(targets), batch, class_count)
        if (region_rows := _concat_ignore_regions(targets)) is None:
            return objects
        regions = self._pack_rows(*region_rows, batch, class_count)
        flags = [part.is_valid for part in (objects, regions) if part.is_valid is not None]
        is_valid = torch.stack(flags).all() if flags else None
        return objects._replace(is_valid=is_valid, ignore_regions=regions)

    def _pack_rows(
        self, rows: Tensor, object_counts: list[int], batch: ImageBatch, class_count: int
    ) -> GroundTruth:
        is_valid = None
        if _is_check_deferred(rows):
            host_rows = rows.detach().to("cpu", non_blocking=True)
            copy_event = torch.cuda.current_stream(rows.device).record_event()
            self._pending_checks.append((copy_event, host_rows, object_counts, class_count))
            is_valid_row = _get_label_validity(rows, class_count) & _get_box_validity(rows)
            rows, is_valid = rows.where(is_valid_row[:, None], 0), is_valid_row.all()
        else:
            _check_values(rows, object_counts, class_count)

        image_rows = [(*scales, index) for index, scales in enumerate(batch.get_box_scales())]
        repeats = torch.tensor(object_counts, device="cpu")
        metadata = torch.tensor(image_rows, dtype=torch.float32, device="cpu")
        metadata = copy_to_device(metadata.repeat_interleave(repeats, dim=0), batch.pixels.device)
        rows = copy_to_device(rows, batch.pixels.device)
        boxes = rows[:, :4] * metadata[:, :4]
        return GroundTruth(boxes, rows[:, 4].long(), metadata[:, 4].long(), is_valid)

    def raise_pending_error(self, blocking: bool) -> None:
        """Check the CUDA targets of earlier calls.

        Args:
            blocking: Wait for every copy. Otherwise, check only the copies that are complete.

        Raises:
            ValueError: One of those targets was invalid. Each call's error is raised once.
        """
        while self._pending_checks and (blocking or self._pending_checks[0][0].query()):
            copy_event, *arguments = self._pending_checks.popleft()
            if blocking:
                copy_event.synchronize()
            try:
                _check_values(*arguments)  # type: ignore[arg-type]
            except ValueError as error:
                raise ValueError(f"{error} (in an earlier call, whose losses were NaN)") from None


def _is_check_deferred(rows: Tensor) -> bool:
    return rows.is_cuda


def _concat_targets(targets: Targets) -> tuple[Tensor, list[int]]:
    """Return `[N, 5]` float32 rows of box and label, and the number of rows of each image."""
    all_boxes, all_labels = [], []
    for index, target in enumerate(targets):
        boxes, labels = target["boxes"], target["labels"]
        if boxes.numel() == 0:
            boxes = boxes.reshape(0, 4)
        if labels.ndim != 1 or boxes.shape != (len(labels), 4):
            raise ValueError(
                f"targets[{index}] must have boxes [N, 4] and labels [N], "
                f"got {list(boxes.shape)} and {list(labels.shape)}"
            )
        all_boxes.append(boxes)
        all_labels.append(labels)
    columns = torch.cat(all_boxes).float(), torch.cat(all_labels).float()[:, None]
    return torch.cat(columns, dim=1), [len(labels) for labels in all_labels]


def _concat_ignore_regions(targets: Targets) -> tuple[Tensor, list[int]] | None:
    """Return the ignore regions as `_concat_targets` does objects, or None if there are none."""
    all_regions, region_counts = [], [0] * len(targets)
    for index, target in enumerate(targets):
        regions = target.get("ignore_regions")
        if regions is None or regions.numel() == 0:
            continue
        if regions.ndim != 2 or regions.shape[1] != 4:
            raise ValueError(
                f"targets[{index}] must have ignore_regions [M, 4], got {list(regions.shape)}"
            )
        all_regions.append(regions)
        region_counts[index] = len(regions)
    if not all_regions:
        return None
    return functional.pad(torch.cat(all_regions).float(), (0, 1)), region_counts


def _get_label_validity(rows: Tensor, class_count: int) -> Tensor:
    return (rows[:, 4] >= 0) & (rows[:, 4] < class_count)


def _get_box_validity(rows: Tensor) -> Tensor:
    sizes = rows[:, 2:4] - rows[:, :2]  # A non-finite coordinate gives NaN or an infinity.
    return ((sizes >= 0) & (sizes < torch.inf)).all(dim=1)


def _check_values(rows: Tensor, object_counts: list[int], class_count: int) -> None:
    has_valid_label = _get_label_validity(rows, class_count)
    invalid_indices = (~(has_valid_label & _get_box_validity(rows))).nonzero()
    if len(invalid_indices) == 0:
        return
    row_index = int(invalid_indices[0])
    image_index = bisect_right(list(accumulate(object_counts)), row_index)
    *box, label = rows[row_index].tolist()
    if has_valid_label[row_index]:
        raise ValueError(f"targets[{image_index}] must have finite xyxy boxes, got {box}")
    raise ValueError(
        f"targets[{image_index}] must have labels in [0, {class_count}), with no background "
        f"class, got {label:g}"
    )
