"""The layers that the architectures are built from. Their attribute names are state-dict keys."""

from collections.abc import Iterable
from typing import cast

from torch import Tensor, nn
from torch.nn import functional

from focusops.models.feature_maps import (
    concat_channels,
    copy_feature_map,
    is_eager_inference,
    max_pool_5x5,
)
from focusops.nn import SPDConv
from focusops.nn.method_overrides import is_intercepted


class Conv(nn.Module):
    """A convolution padded by `kernel_size // 2`, followed by BatchNorm and SiLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.bn(self.conv(x)))


class Bottleneck(nn.Module):
    """A 1x1 and a 3x3 `Conv`. With `residual`, the input is added to their output."""

    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(Conv(channels, channels), Conv(channels, channels, kernel_size=3))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.residual else self.body(x)


class C3(nn.Module):
    """A cross-stage partial block: half of the channels pass through bottlenecks.

    One convolution, `split`, computes both the main branch's input and the shortcut.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        depth: The number of bottlenecks.
        residual: Gives each bottleneck a residual connection.
        downsample: `split` reads the space-to-depth view of the input, at half the resolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        *,
        residual: bool = False,
        downsample: bool = False,
    ) -> None:
        super().__init__()
        self.split = (SPDConv if downsample else Conv)(in_channels, out_channels, kernel_size=1)
        self.bottlenecks = nn.Sequential(
            *(Bottleneck(out_channels // 2, residual) for _ in range(depth))
        )
        self.join = Conv(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = self.split(x)
        main, shortcut = features.chunk(2, dim=1)
        if not (is_eager_inference() and self._owns_features()):
            return self.join(concat_channels(self.bottlenecks(main), shortcut))
        # Updating `main` in place makes `features` the concatenation, without copying `shortcut`.
        if all(bottleneck.residual for bottleneck in self.bottlenecks):
            for bottleneck in cast(Iterable[Bottleneck], self.bottlenecks):
                main.add_(bottleneck.body(main))
        else:
            copy_feature_map(main, self.bottlenecks(main))
        return self.join(features)

    def _owns_features(self) -> bool:
        """Return whether no hook and no foreign module can hold the output of `split`."""
        return (
            type(self.split) in (Conv, SPDConv)
            and type(self.bottlenecks) is nn.Sequential
            and all(type(bottleneck) is Bottleneck for bottleneck in self.bottlenecks)
            and _is_unobserved(self.split)
            and _is_unobserved(self.bottlenecks)
        )


def _is_unobserved(module: nn.Module) -> bool:
    """Return whether `module` and its descendants are known layers that run no hooks."""
    return (
        type(module) in _KNOWN_MODULE_TYPES
        and not is_intercepted(module)
        and all(map(_is_unobserved, module.children()))
    )


# These keep no reference to their input or output.
_KNOWN_MODULE_TYPES = {Bottleneck, Conv, SPDConv, nn.BatchNorm2d, nn.Conv2d, nn.Sequential, nn.SiLU}


class DownsampleFusion(nn.Module):
    """A bottom-up step of the neck: downsamples `fine`, and fuses it with `lateral` in a `C3`."""

    def __init__(
        self, fine_channels: int, lateral_channels: int, out_channels: int, depth: int = 1
    ) -> None:
        super().__init__()
        self.shrink = Conv(fine_channels, fine_channels, kernel_size=3, stride=2)
        self.c3 = C3(fine_channels + lateral_channels, out_channels, depth)

    def forward(self, fine: Tensor, lateral: Tensor) -> Tensor:
        return self.c3(concat_channels(self.shrink(fine), lateral))


class SPPF(nn.Module):
    """Spatial pyramid pooling: three chained 5x5 max pools give windows of 5, 9 and 13 pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow = Conv(channels, channels // 2)
        self.join = Conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.narrow(x)]
        for _ in range(3):
            maps.append(max_pool_5x5(maps[-1]))
        return self.join(concat_channels(*maps))


class AttentionLePE(nn.Module):
    """Global self-attention, with a depthwise convolution of the values as positional encoding."""

    def __init__(self, channels: int, head_count: int = 8) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Conv2d(channels, 3 * channels, kernel_size=1, bias=False)
        self.position = nn.Conv2d(channels, channels, kernel_size=5, padding=2, groups=channels)
        self.project = nn.Conv2d(channels, channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=1)
        # [B, heads, pixels, channels per head]. For a channels-last `x`, these views have the
        # unit last stride that the fused attention kernels require.
        tokens = [
            projection.flatten(2).unflatten(1, (self.head_count, -1)).transpose(2, 3)
            for projection in (query, key, value)
        ]
        attended = functional.scaled_dot_product_attention(*tokens)
        return self.project(self.position(value) + attended.transpose(2, 3).reshape(value.shape))
