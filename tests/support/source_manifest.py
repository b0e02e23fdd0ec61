"""Detects a binary that was built from other sources. See cmake/source_manifest.cmake."""

import hashlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check_binary_is_current(binary_path, rebuild_command, root=ROOT):
    """Raise `pytest.UsageError` unless `binary_path` was built from the sources under `root`."""
    manifest = re.search(rb"focusops source manifest\n([^\0]+)", Path(binary_path).read_bytes())
    if manifest is None:
        reason = "it has no source manifest"
    elif changed_sources := find_changed_sources(manifest[1].decode(), root):
        reason = f"these sources have changed: {', '.join(changed_sources)}"
    else:
        return
    raise pytest.UsageError(f"{binary_path} is stale, as {reason}. Run `{rebuild_command}`.")


def find_changed_sources(manifest, root):
    """A new file needs no entry: it affects the binary only through an edit of a listed file."""
    entries = (line.split(" ", 1) for line in manifest.splitlines())
    return [name for digest, name in entries if compute_digest(root / name) != digest]


def compute_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
