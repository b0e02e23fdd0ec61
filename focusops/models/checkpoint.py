"""Checkpoints: one safetensors file, with the model's configuration as JSON in its header."""

import json
import os
import textwrap
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from focusops._types import FULL_RANGE, CategoryIds, PixelRange
from focusops.errors import InputError
from focusops.models.detector import Detector
from focusops.models.factory import NAMES, create

# Version 2 added the checksum, `pixel_range` and the progress key "initial_version".
FORMAT_VERSION = 2
_PROGRESS_KEYS = {"settings", "steps", "epochs", "history", "initial_version"}
# Maps a group name, such as "model" or "optimizer", to a flat state dict.
TensorGroups = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class ModelConfig:
    """The arguments that rebuild a model. The field names are checkpoint keys.

    Attributes:
        architecture: One of `focusops.models.NAMES`.
        without: The members of `focusops.models.ABLATIONS` that are disabled.
        classes: The category id of each class name, in label order.
        image_size: The length to which each image's longer side is scaled.
        pixel_range: How 16-bit images are scaled, as in `read_image`.
    """

    architecture: str
    without: list[str]
    classes: CategoryIds
    image_size: int
    pixel_range: PixelRange = None

    def build_model(self) -> Detector:
        """Return a randomly initialized model with this configuration."""
        ablations = dict.fromkeys(self.without, False)
        model = create(
            self.architecture, len(self.classes), image_size=self.image_size, **ablations
        )
        model.pixel_range = self.pixel_range
        return model


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file.

    Attributes:
        description: The model's configuration.
        tensors: `tensors["model"]` is the model's state dict, including its anchors. The other
            groups are needed only to resume training.
        progress: The training options, step count and history, or None if it cannot be resumed.
        path: The file that it was read from, for error messages.
    """

    description: ModelConfig
    tensors: TensorGroups
    progress: dict[str, Any] | None = None
    path: Path | None = field(default=None, compare=False)

    def model(self) -> Detector:
        """Build the model and load its weights.

        Returns:
            A new `Detector` on the CPU, in eval mode.

        Raises:
            InputError: The configuration is invalid, or the tensors do not fit it.
        """
        try:
            model = self.description.build_model()
            model.load_state_dict(self.tensors["model"])
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path} is not a valid {self.description.architecture} checkpoint: "
                + textwrap.shorten(str(error), 300)
            ) from None
        return model.eval()

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically: a crash leaves either the old file or the new one.

        Args:
            path: The file to create or replace.
        """
        flat_tensors = {
            f"{group}/{name}": tensor.detach().cpu().contiguous()
            for group, tensors in self.tensors.items()
            for name, tensor in tensors.items()
        }
        header = {
            "version": FORMAT_VERSION,
            "checksum": _compute_checksum(flat_tensors),
            "model": asdict(self.description),
            "progress": self.progress,
        }
        temporary_path = path.with_name(f".{path.name}.part")
        with temporary_path.open("wb") as file:
            file.write(safetensors.torch.save(flat_tensors, {"focusops": json.dumps(header)}))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint, without executing any code from the file.

    Args:
        path: A file that `focusops train` wrote.

    Returns:
        Its contents, with the tensors on the CPU.

    Raises:
        InputError: The file is not a checkpoint, is corrupt, or has an unsupported format version
            or architecture.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("focusops", "{}"))
            flat_tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a checkpoint: {error}") from None
    if not isinstance(header, dict) or "version" not in header:
        raise InputError(f"{path} is a safetensors file, but not a focusops checkpoint")
    if header["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {header['version']}; upgrade focusops to read it"
        )
    if header["version"] > 1 and header.get("checksum") != _compute_checksum(flat_tensors):
        raise InputError(f"{path} is corrupt: its tensors do not match the checksum in its header")
    tensors: TensorGroups = {}
    for key, tensor in flat_tensors.items():
        group, _, name = key.partition("/")
        tensors.setdefault(group, {})[name] = tensor
    try:
        config, progress = _parse_header(header)
        model_tensors = tensors["model"]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt: a field is missing or invalid: {error}") from None
    if config.architecture not in NAMES:
        raise InputError(
            f"{path} has the unknown architecture {config.architecture!r}; this version of "
            f"focusops has {', '.join(NAMES)}"
        )
    # Version 1 has no checksum, so only values that training never saves reveal its corruption.
    for name, tensor in model_tensors.items():
        is_nonnegative = name.endswith(("running_var", "anchors"))
        if not tensor.isfinite().all() or (is_nonnegative and (tensor < 0).any()):
            raise InputError(f"{path} is corrupt: {name} has non-finite or out-of-range values")
    return Checkpoint(config, tensors, progress, Path(path))


def _parse_header(header: dict[str, Any]) -> tuple[ModelConfig, dict[str, Any] | None]:
    """Return the configuration and the progress, with the fields that version 1 implied."""
    fields, progress = dict(header["model"]), header["progress"]
    if header["version"] == 1:
        fields["pixel_range"] = FULL_RANGE
        progress = progress and progress | {"initial_version": 1}
    if fields["pixel_range"] is not None:
        low, high = fields["pixel_range"] = tuple(fields["pixel_range"])
        if not low < high:
            raise ValueError(f"pixel_range must be increasing, got {[low, high]}")
    if not isinstance(fields["classes"], dict):
        raise TypeError(f"classes must map names to ids, got {fields['classes']!r}")
    if progress and (missing := _PROGRESS_KEYS - set(progress)):
        raise ValueError(f"progress lacks {sorted(missing)}")
    return ModelConfig(**fields), progress


def _compute_checksum(flat_tensors: dict[str, Tensor]) -> int:
    """Return the CRC-32 of the names, dtypes, shapes and bytes of contiguous CPU tensors."""
    checksum = 0
    for key, tensor in sorted(flat_tensors.items()):
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
