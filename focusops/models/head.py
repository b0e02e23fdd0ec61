"""The detection head, and the decoding of its logits into boxes and scores."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from focusops.models.feature_maps import is_eager_inference

ANCHORS_PER_CELL = 3
# The default (width, height) of the anchors, in pixels, for each stride.
DEFAULT_ANCHORS = {
    4: [(5, 6), (8, 14), (15, 11)],
    8: [(10, 13), (16, 30), (33, 23)],
    16: [(30, 61), (62, 45), (59, 119)],
    32: [(116, 90), (156, 198), (373, 326)],
}


class Head(nn.ModuleList):
    """One 1x1 convolution per level, which gives `[B, H, W, anchors, 5 + classes]` logits."""

    def __init__(self, channels_by_stride: dict[int, int], num_classes: int) -> None:
        super().__init__()
        for stride, channels in channels_by_stride.items():
            conv = nn.Conv2d(channels, ANCHORS_PER_CELL * (5 + num_classes), kernel_size=1)
            assert conv.bias is not None
            # The priors assume 8 objects in a 640 x 640 image, and equally frequent classes.
            bias = conv.bias.detach().view(ANCHORS_PER_CELL, -1)
            bias[:, 4] = math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] = math.log(0.6 / (num_classes - 0.99999))
            self.append(conv)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [
            conv(maps[level]).permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1))
            for level, conv in enumerate(self)
        ]


class AnchorGrid(NamedTuple):
    """The decoding constants of all A anchors, ordered by level, row, column and anchor size.

    A box's center is `center_offsets + center_scales * sigmoid`. The last two columns of both
    tables are 0, so that one expression decodes all four coordinates.
    """

    center_offsets: Tensor  # [A, 4]
    center_scales: Tensor  # [A, 4]
    size_indices: Tensor  # [A]: the row of `anchors.view(-1, 2)` that has each anchor's size


def make_anchor_grid(
    height: int, width: int, strides: Sequence[int], device: torch.device
) -> AnchorGrid:
    """Compute the anchor grid of an input size, without copying from the host.

    Args:
        height: The height of the network's input.
        width: The width of the network's input.
        strides: The stride of each level.
        device: Where to create the tensors.

    Returns:
        A new grid. It does not depend on the anchor sizes, which may change between calls.
    """
    offsets, scales, size_indices = [], [], []
    for level, stride in enumerate(strides):
        rows, columns, level_size_indices = torch.meshgrid(
            torch.arange((height + stride - 1) // stride, device=device),
            torch.arange((width + stride - 1) // stride, device=device),
            torch.arange(ANCHORS_PER_CELL, device=device) + level * ANCHORS_PER_CELL,
            indexing="ij",
        )
        cells = torch.stack([columns, rows], dim=-1).flatten(0, 2).float()
        offsets.append((cells - 0.5) * stride)
        scales.append(torch.full_like(cells, 2 * stride))
        size_indices.append(level_size_indices.flatten())
    return AnchorGrid(
        functional.pad(torch.cat(offsets), (0, 2)),
        functional.pad(torch.cat(scales), (0, 2)),
        torch.cat(size_indices),
    )


def get_anchor_grid(batch: Tensor, strides: Sequence[int]) -> AnchorGrid:
    """Return the anchor grid of a `[B, 3, H, W]` `batch`, from a cache where that is safe."""
    height, width = batch.shape[2:]
    # A traced program or a CUDA graph must not refer to tensors that the cache can free.
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(batch) is not Tensor
        or (batch.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return make_anchor_grid(height, width, strides, batch.device)
    stream_handle = torch.cuda.current_stream(batch.device).cuda_stream if batch.is_cuda else None
    return _get_cached_grid(height, width, tuple(strides), batch.device, stream_handle)


@lru_cache(maxsize=8)
def _get_cached_grid(
    height: int, width: int, strides: tuple[int, ...], device: torch.device, _stream: int | None
) -> AnchorGrid:
    """The key includes `_stream`, because other streams are not ordered after the allocation."""
    with torch.inference_mode(False):  # A later call may need the tensors for autograd.
        return make_anchor_grid(height, width, strides, device)


def concat_levels(levels: list[Tensor]) -> Tensor:
    """Join the output of `Head` into a new `[B, A, 5 + classes]` tensor, in `AnchorGrid` order."""
    return torch.cat([logits.flatten(1, 3) for logits in levels], dim=1)


def decode_boxes(
    sigmoids: Tensor, grid: AnchorGrid, anchors: Tensor, out: Tensor | None = None
) -> Tensor:
    """Decode boxes: center = (2 * sigmoid - 0.5 + cell) * stride, size = anchor * (2 * sigmoid)^2.

    Args:
        sigmoids: `[..., A, 4]`, the sigmoid of each anchor's first four logits.
        grid: The constants of those A anchors.
        anchors: `[levels, anchors per cell, 2]`, the anchor sizes.
        out: Where to write the result. It may be `sigmoids`.

    Returns:
        `[..., A, 4]` cxcywh boxes, in pixels.
    """
    size_table = functional.pad(anchors.flatten(0, 1).to(sigmoids.dtype), (2, 0))
    sizes = size_table.index_select(0, grid.size_indices)
    gains = torch.addcmul(grid.center_scales, sigmoids, sizes, value=4)
    return torch.addcmul(grid.center_offsets, sigmoids, gains, out=out)


def decode_levels(levels: list[Tensor], grid: AnchorGrid, anchors: Tensor) -> Tensor:
    """Decode the output of `Head`, with a number of kernels that is independent of its shape.

    Args:
        levels: The logits of each level.
        grid: The anchor grid of the network's input.
        anchors: `[levels, anchors per cell, 2]`, the anchor sizes.

    Returns:
        `[B, A, 5 + classes]` in at least float32, in the `"yolov5"` layout of `postprocess`.
    """
    logits = concat_levels(levels)
    prediction = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid_()
    sigmoids = prediction[..., :4]
    if not is_eager_inference():
        return torch.cat([decode_boxes(sigmoids, grid, anchors), prediction[..., 4:]], dim=-1)
    decode_boxes(sigmoids, grid, anchors, out=sigmoids)
    return prediction
