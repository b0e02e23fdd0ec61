"""Validated access to the lists in a COCO JSON file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from focusops.data.files import read_text
from focusops.errors import InputError

Id = int | str
Entry = dict[str, Any]
# Compared with `type(value)`, because `isinstance` would accept a bool as an int.
SCALAR_TYPES = (int, float, str)


class CocoDocument:
    """A parsed JSON file whose lists are validated on access."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        try:
            self.root = json.loads(text, object_pairs_hook=_make_object)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None

    def iterate_entries(self, section: str, *required_keys: str) -> Iterator[tuple[str, Entry]]:
        """Yield the location and value of each entry of the list named `section`."""
        if not isinstance(self.root, dict) or not isinstance(self.root.get(section), list):
            raise InputError(f"{self.path} must be an object with a list of {section!r}")
        for index, entry in enumerate(self.root[section]):
            location = f"{self.path}: {section}[{index}]"
            if not isinstance(entry, dict):
                raise InputError(f"{location} must be an object, got {entry!r:.100}")
            for key in required_keys:
                value = entry.get(key)
                if type(value) not in SCALAR_TYPES:
                    raise InputError(
                        f"{location}: {key} must be a string or a number, got {value!r:.100}"
                    )
            yield location, entry

    def index_entries(self, section: str, required_key: str) -> dict[Id, tuple[str, Entry]]:
        """Return the results of `iterate_entries` by their `id`, which must be unique."""
        entry_by_id: dict[Id, tuple[str, Entry]] = {}
        for location, entry in self.iterate_entries(section, "id", required_key):
            entry_id = normalize_id(entry["id"])
            if entry_id in entry_by_id:
                raise InputError(f"{location}: id {entry['id']!r} is used twice")
            entry_by_id[entry_id] = location, entry
        return entry_by_id


def _make_object(pairs: list[tuple[str, Any]]) -> Entry:
    """Reject conflicting duplicate keys, of which `json` would silently keep the last."""
    entry: Entry = {}
    for key, value in pairs:
        first_value = entry.setdefault(key, value)
        if first_value is not value and first_value != value:
            raise ValueError(f"an object gives {key!r} two different values")
    return entry


def normalize_id(value: object) -> Id:
    """Map 7, 7.0 and "7" to one id, because labeling tools mix these forms."""
    match = re.fullmatch(r"(-?\d{1,100})(\.0)?", str(value))
    return int(match[1]) if match else str(value)


def get_original_id(entry: Entry) -> Id:
    """Return the `id` of `entry` as the file has it, which a results file must repeat."""
    return entry["id"] if isinstance(entry["id"], str) else normalize_id(entry["id"])
