"""Reading of files that `torch.save` wrote, without importing or calling the names in them."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from focusops.errors import InputError


class _ObjectStub:
    """Replaces every class and function that `weights_only` rejects, and keeps only attributes."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_pickle(path: Path) -> Any:
    """Read a file with torch's restricted unpickler.

    Args:
        path: A file in the zip format of `torch.save`.

    Returns:
        The saved object, with its tensors on the CPU. A module is a stub with its attributes.

    Raises:
        InputError: The file is corrupt, or requires code to load.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            # `torch.load` does not verify checksums. They are 0 if the writer disabled them.
            for member in archive.infolist():
                if member.CRC:
                    archive.read(member)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_ObjectStub, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise any exception type.
        # torch's outer message advises `weights_only=False`. Its context has the cause.
        cause = error.__context__ or error
        raise InputError(f"{path} cannot be read as a PyTorch file: {cause}") from None


def extract_state_dict(module: object) -> dict[str, Tensor]:
    """Return the state dict of `module`: a module stub from `read_pickle`, or a state dict."""
    if isinstance(module, dict):
        return {str(key): value for key, value in module.items() if isinstance(value, Tensor)}
    attributes = getattr(module, "__dict__", {})
    tensors = extract_state_dict(attributes.get("_parameters", {}) | attributes.get("_buffers", {}))
    for name, child in attributes.get("_modules", {}).items():
        tensors |= {f"{name}.{key}": value for key, value in extract_state_dict(child).items()}
    return tensors
