"""Naming and writing of the files that `eval` and `detect` produce."""

import json
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any

from focusops.errors import InputError


@contextmanager
def create_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a new binary file, and remove it if the block fails, so that no partial file remains."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise


def write_results(path: Path, document: Any) -> None:
    """Write `document` to a new JSON file.

    Raises:
        InputError: `path` cannot be written. The results took a full run to compute, so they are
            saved in the temporary directory if possible, and the message says where.
    """
    content = json.dumps(document).encode()
    try:
        with create_file(path) as file:
            file.write(content)
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror or error}"
        with suppress(OSError):
            fallback_path = Path(tempfile.mkdtemp(prefix="focusops-"), path.name)
            with create_file(fallback_path) as file:
                file.write(content)
            message += f". The results are in {fallback_path}"
        raise InputError(message) from None


def assign_drawing_names(image_names: Iterable[PurePath]) -> dict[PurePath, PurePath]:
    """Give each image a distinct name for its JPEG drawing.

    Args:
        image_names: Relative paths.

    Returns:
        For each, the same path, with `.jpg` appended unless it has that suffix. If another drawing
        or a directory has that name, `-2`, `-3`, ... is inserted before the suffix.
    """

    def make_key(name: PurePath) -> str:
        """Return one key for the names that Windows or macOS treats as the same file."""
        return unicodedata.normalize("NFC", str(name)).casefold()

    # JPEG files come first, so that they keep their own names.
    preferred_names = {
        name: name if name.suffix == ".jpg" else name.with_name(f"{name.name}.jpg")
        for name in sorted(image_names, key=lambda name: name.suffix != ".jpg")
    }
    preferred_keys = set(map(make_key, preferred_names.values()))
    used_keys = {make_key(parent) for name in preferred_names for parent in name.parents}
    drawing_names = {}
    for image_name, preferred_name in preferred_names.items():
        name, attempt_count = preferred_name, 1
        while make_key(name) in used_keys or (
            attempt_count > 1 and make_key(name) in preferred_keys
        ):
            attempt_count += 1
            name = preferred_name.with_stem(f"{preferred_name.stem}-{attempt_count}")
        used_keys.add(make_key(name))
        drawing_names[image_name] = name
    return drawing_names
