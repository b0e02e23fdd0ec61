"""The options that determine a training run."""

import math
from dataclasses import dataclass
from typing import Literal

from focusops.errors import InputError

# Twice the largest stride, so that BatchNorm sees more than one value per channel.
MIN_IMAGE_SIZE = 64
# The default number of images per batch for validation, `eval` and `detect` on a GPU.
GPU_BATCH_SIZE = 16


@dataclass(frozen=True)
class TrainConfig:
    """Each field is a checkpoint key and an option that `focusops train --help` describes."""

    train: str = ""
    val: str | None = None
    train_images: str | None = None
    val_images: str | None = None
    model: str = "focusdet"
    without: tuple[str, ...] = ()
    size: int = 640
    crop: int | None = None
    epochs: int = 300
    minutes: float | None = None
    batch_size: int = 16
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: float | None = None
    box_loss: Literal["siou", "giou", "ciou"] = "siou"
    mosaic: float = 1.0
    anchors: Literal["fitted", "default"] = "fitted"
    precision: Literal["auto", "mixed", "float32"] = "auto"
    eval_every: int = 1
    seed: int = 0
    weights: str | None = None

    def __post_init__(self) -> None:
        for name in ("size", "crop"):
            value = getattr(self, name)
            if value is not None and value < MIN_IMAGE_SIZE:
                raise InputError(f"--{name} must be at least {MIN_IMAGE_SIZE}, got {value}")
        for name in ("epochs", "minutes", "batch_size", "learning_rate", "eval_every"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                option = name.replace("_", "-")
                raise InputError(f"--{option} must be above 0 and finite, got {value}")
        if not 0 <= self.mosaic <= 1:
            raise InputError(f"--mosaic must lie in [0, 1], got {self.mosaic}")
        if self.without and self.model != "focusdet":
            raise InputError(f"--without applies only to focusdet, got --model {self.model}")
