"""Layers built on the ops."""

from focusops.nn.fused_conv import FusedConv
from focusops.nn.spd_conv import SPDConv

__all__ = ["FusedConv", "SPDConv"]
