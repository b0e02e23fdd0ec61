"""Backbones and necks.

The digit in a feature map's name is the base-2 logarithm of its stride: `c3` and `p3` have stride
8. `c` is a backbone output, `t` a top-down map, and `p`, `q` and `s` are the later neck maps. The
attribute names are state-dict keys.
"""

from typing import Literal

from torch import Tensor, nn

from focusops.models.blocks import C3, SPPF, AttentionLePE, Conv, DownsampleFusion
from focusops.models.feature_maps import upsample_and_concat
from focusops.nn import SPDConv


class Network(nn.Module):
    """Maps a batch of images to one feature map per entry of `channels_by_stride`, finest first."""

    channels_by_stride: dict[int, int]
    # YOLOv5s's name for each submodule that has another name here, for `load_weights`.
    canonical_prefixes: dict[str, str]


def make_stem(out_channels: int) -> nn.Module:
    """Return the first layer, which is equivalent to a 6x6 convolution with stride 2."""
    return SPDConv(3, out_channels, kernel_size=3)


def make_stage(
    in_channels: int, out_channels: int, depth: int, space_to_depth: bool = False
) -> nn.Sequential:
    """Build a backbone stage that halves the resolution.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        depth: The number of bottlenecks.
        space_to_depth: Downsample by space-to-depth instead of a strided convolution.

    Returns:
        A 3x3 `Conv`, followed by a `C3`.
    """
    return nn.Sequential(
        Conv(in_channels, out_channels, kernel_size=3, stride=1 if space_to_depth else 2),
        C3(out_channels, out_channels, depth, residual=True, downsample=space_to_depth),
    )


class FocusDet(Network):
    """The STCF-EANet backbone and the Bottom Focus-PAN neck. With no component, it is YOLOv5s.

    Args:
        space_to_depth: Downsample the backbone by space-to-depth.
        attention: Add `AttentionLePE` after the last backbone stage.
        bottom_focus: Extend the neck to stride 4.
        width: The channels at stride 8. YOLOv5n has 64.
    """

    def __init__(
        self,
        space_to_depth: bool = True,
        attention: bool = True,
        bottom_focus: bool = True,
        width: int = 128,
    ) -> None:
        super().__init__()
        self.bottom_focus = bottom_focus
        w2, w3, w4, w5 = width // 2, width, 2 * width, 4 * width  # The channels at each stride.
        self.channels_by_stride = ({4: w2} if bottom_focus else {}) | {8: w3, 16: w4, 32: w5}
        self.canonical_prefixes = {"t3.0": "p3"}
        self.c2 = nn.Sequential(make_stem(w2 // 2), make_stage(w2 // 2, w2, 1, space_to_depth))
        self.c3 = make_stage(w2, w3, 2, space_to_depth)
        self.c4 = make_stage(w3, w4, 3, space_to_depth)
        self.t5 = nn.Sequential(
            make_stage(w4, w5, 1, space_to_depth),
            AttentionLePE(w5) if attention else nn.Identity(),
            SPPF(w5),
            Conv(w5, w4),
        )
        self.t4 = nn.Sequential(C3(w4 + w4, w4), Conv(w4, w3))
        if bottom_focus:
            self.t3 = nn.Sequential(C3(w3 + w3, w3), Conv(w3, w3))
            self.p2 = C3(w3 + w2, w2)
        self.p3 = DownsampleFusion(w2, w3, w3) if bottom_focus else C3(w3 + w3, w3)
        self.p4 = DownsampleFusion(w3, w3, w4)
        self.p5 = DownsampleFusion(w4, w4, w5)

    def forward(self, x: Tensor) -> list[Tensor]:
        c2 = self.c2(x)
        c3 = self.c3(c2)
        c4 = self.c4(c3)
        t5 = self.t5(c4)
        t4 = self.t4(upsample_and_concat(t5, c4))
        if self.bottom_focus:
            t3 = self.t3(upsample_and_concat(t4, c3))
            p2 = self.p2(upsample_and_concat(t3, c2))
            fine_maps = [p2, self.p3(p2, t3)]
        else:
            fine_maps = [self.p3(upsample_and_concat(t4, c3))]
        p4 = self.p4(fine_maps[-1], t4)
        return [*fine_maps, p4, self.p5(p4, t5)]


class SFYOLOv5(Network):
    """SF-YOLOv5 and the variants of its ablation study.

    Args:
        variant: `"n5"` is YOLOv5s without its stride-32 stage. `"pb"` adds PB-FPN, `"full"` also
            adds an SPPF before each head, and `"p5"` also adds a stride-32 head.
        large: Doubles the channels and triples the bottlenecks.
    """

    def __init__(self, variant: Literal["n5", "pb", "full", "p5"], large: bool = False) -> None:
        super().__init__()
        self.variant = variant
        width, depth = (256, 3) if large else (128, 1)  # `width` is the channels at stride 8.
        self.channels_by_stride = {8: width, 16: 2 * width}
        self.canonical_prefixes = {
            "c3.0": "c2.0",
            "c3.1": "c2.1",
            "c3.2": "c3",
            "t4.0": "c4",
            "t4.1": "sppf4",  # YOLOv5s has no SPPF at stride 16.
            "t4.2": "t4.1",
        }
        self.c3 = nn.Sequential(
            make_stem(width // 4),
            make_stage(width // 4, width // 2, depth),
            make_stage(width // 2, width, 2 * depth),
        )
        self.t4 = nn.Sequential(
            make_stage(width, 2 * width, 3 * depth), SPPF(2 * width), Conv(2 * width, width)
        )
        self.p3 = C3(2 * width, width, depth)
        self.p4 = DownsampleFusion(width, width, 2 * width, depth)
        if variant != "n5":
            self.narrow, self.q3 = Conv(2 * width, width), C3(3 * width, width, depth)
        if variant in ("full", "p5"):
            self.s3, self.s4 = SPPF(width), SPPF(2 * width)
        if variant == "p5":
            self.channels_by_stride[32] = 4 * width
            self.s5 = nn.Sequential(
                Conv(2 * width, 2 * width, kernel_size=3, stride=2),
                C3(2 * width, 4 * width, depth),
                SPPF(4 * width),
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.c3(x)
        t4 = self.t4(c3)
        p3 = self.p3(upsample_and_concat(t4, c3))
        p4 = self.p4(p3, t4)
        if self.variant == "n5":
            return [p3, p4]
        q3 = self.q3(upsample_and_concat(self.narrow(p4), c3, p3))
        if self.variant == "pb":
            return [q3, p4]
        return [self.s3(q3), self.s4(p4), *([self.s5(p4)] if self.variant == "p5" else [])]
