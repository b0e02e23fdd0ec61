"""The documented import path of `read_checkpoint`."""

from focusops.models.checkpoint import read_checkpoint

__all__ = ["read_checkpoint"]
