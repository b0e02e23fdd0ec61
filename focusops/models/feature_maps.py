"""Concatenation, upsampling and pooling of `[B, C, H, W]` feature maps."""

import torch
from torch import Tensor
from torch.nn import functional

from focusops._torch_compat import is_transform_active

# torch copies a strided tensor one element at a time on a GPU, so channels-last maps are copied as
# words of this type, each of which holds several channels.
_WORD_DTYPE = torch.int64


def is_eager_inference() -> bool:
    """Return whether ops run directly: with no autograd, compiler, tracer or function transform."""
    return not (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transform_active()
    )


def concat_channels(*maps: Tensor) -> Tensor:
    """Return `torch.cat(maps, dim=1)`."""
    if not _can_view_as_words(*maps):
        return torch.cat(maps, dim=1)
    output = _allocate_concatenation(maps)
    torch.cat([_view_as_words(x) for x in maps], dim=3, out=_view_as_words(output))
    return output


def upsample_and_concat(coarse: Tensor, *laterals: Tensor) -> Tensor:
    """Upsample a feature map, and concatenate it with others along the channels.

    Args:
        coarse: Upsampled by 2, with nearest-neighbor interpolation.
        *laterals: Feature maps with twice the height and width of `coarse`.

    Returns:
        The channels of `coarse`, followed by those of `laterals`.
    """
    if not _can_view_as_words(coarse, *laterals):
        return torch.cat([functional.interpolate(coarse, scale_factor=2.0), *laterals], dim=1)
    # The upsampled map is written straight into the output, and is never materialized.
    output = _allocate_concatenation((coarse, *laterals))
    upsampled, *lateral_slices = output.split([x.shape[1] for x in (coarse, *laterals)], dim=1)
    height, width = coarse.shape[2:]
    pixel_blocks = _view_as_words(upsampled).unflatten(2, (width, 2)).unflatten(1, (height, 2))
    pixel_blocks.copy_(_view_as_words(coarse)[:, :, None, :, None])
    for destination, lateral in zip(lateral_slices, laterals, strict=True):
        copy_feature_map(destination, lateral)
    return output


def copy_feature_map(destination: Tensor, source: Tensor) -> None:
    """Copy `source` into `destination`, which may be a range of a larger map's channels."""
    if _can_view_as_words(destination, source):
        destination, source = _view_as_words(destination), _view_as_words(source)
    destination.copy_(source)


def max_pool_5x5(x: Tensor) -> Tensor:
    """Return the maximum of each 5x5 window of `x`, with stride 1 and the size of `x`."""
    if not (x.is_cpu and is_eager_inference()):
        return functional.max_pool2d(x, kernel_size=5, stride=1, padding=2)
    # torch's CPU kernel tracks an index through all 25 taps. Shifted maxima need only six passes.
    x = functional.pad(x, (2, 2, 2, 2), value=-torch.inf)
    for dim in (2, 3):
        for shift in (1, 2, 1):
            length = x.shape[dim] - shift
            x = torch.maximum(x.narrow(dim, 0, length), x.narrow(dim, shift, length))
    return x


def _can_view_as_words(*maps: Tensor) -> bool:
    """Return whether `maps` are channels-last, with one dtype and with word-aligned pixels."""
    if not is_eager_inference():
        return False
    for x in maps:
        if type(x) is not Tensor or x.dtype is not maps[0].dtype:
            return False
        image_stride, channel_stride, row_stride, column_stride = x.stride()
        offsets = x.shape[1], x.storage_offset(), image_stride, row_stride, column_stride
        channels_per_word = _WORD_DTYPE.itemsize // x.element_size()
        if channel_stride != 1 or any(offset % channels_per_word for offset in offsets):
            return False
    return True


def _view_as_words(x: Tensor) -> Tensor:
    """Return the memory of `x` as `[B, H, W, words per pixel]`."""
    return x.permute(0, 2, 3, 1).view(_WORD_DTYPE)


def _allocate_concatenation(maps: tuple[Tensor, ...]) -> Tensor:
    """Return a channels-last tensor with the channels of all `maps` and the size of the last."""
    batch_size, _, height, width = maps[-1].shape
    channel_count = sum(x.shape[1] for x in maps)
    return maps[-1].new_empty(batch_size, height, width, channel_count).permute(0, 3, 1, 2)
