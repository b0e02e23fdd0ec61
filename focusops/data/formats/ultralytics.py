"""Ultralytics' `data.yaml`, which Roboflow and CVAT also write: class names and split paths."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from focusops.data.files import list_entries, read_text
from focusops.data.formats.yolo import MAX_CLASS_COUNT, YoloMetadata
from focusops.data.paths import join_existing, make_absolute, relocate_path
from focusops.data.splits import parse_split_name
from focusops.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")
_PREFERRED_STEMS = ("data", "dataset")
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


class _StringLoader(yaml.SafeLoader):
    """Keeps every scalar a string: YAML would turn the names `no` and `010` into False and 8."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's class attribute)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys, of which PyYAML would silently keep the last."""
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            ((key, _),) = Counter(str(key.value) for key, _ in node.value).most_common(1)
            raise yaml.MarkedYAMLError(
                problem=f"{key!r} occurs twice", problem_mark=node.start_mark
            )
        return mapping


class DataConfig:
    """A parsed `data.yaml`. Its `download` key is never used.

    Args:
        path: The file.
    """

    def __init__(self, path: Path) -> None:
        self.path = make_absolute(path)
        self._values = self._load_values()

    def get_split_entries(self) -> dict[str, list[str]]:
        """Return the directories and image lists of each split, as the file spells them."""
        entries_by_split = {}
        for key, value in self._values.items():
            entries = value if isinstance(value, list) else [value]
            # CVAT uses a subset's own name as the key, and as the stem of its image list.
            is_subset = value == f"{key}.txt"
            split = parse_split_name(key) if key.isalpha() else None
            if not (split or is_subset or key == "minival"):
                continue
            if not all(isinstance(entry, str) for entry in entries):
                raise InputError(f"{self.path}: {key} must be paths, got {value!r:.100}")
            if entries := [entry for entry in entries if entry not in _NULL_VALUES]:
                entries_by_split[split or key] = entries
        return entries_by_split

    def get_root(self) -> str:
        """Return the `path` key, to which the splits are relative, or "" if there is none."""
        root = self._values.get("path", "")
        if not isinstance(root, str):
            raise InputError(f"{self.path}: path must be a directory, got {root!r:.100}")
        return "" if root in _NULL_VALUES else root

    def resolve_entry(self, entry: str) -> Path | None:
        """Return the existing path that one of a split's entries means, or None."""
        directory, root = self.path.parent, self.get_root()
        path = Path(root.replace("\\", "/"), entry.replace("\\", "/"))
        if path.is_absolute() and (found := join_existing(Path("/"), path.parts[1:])):
            return found
        # Roboflow writes ../train/images for a directory beside this file.
        is_roboflow_path = not root and path.parts[:1] == ("..",)
        if is_roboflow_path and (found := join_existing(directory, path.parts[1:])):
            return found
        if path.is_absolute():
            return relocate_path(directory, str(path))
        found = join_existing(directory, path.parts) or relocate_path(directory, str(path))
        # YOLOv5 resolves a path from its repository, and Ultralytics from `datasets`.
        bases = (
            directory.parent,
            directory / "datasets",
            directory.parent / "datasets",
            Path.cwd(),
        )
        # A path such as images/val could match another data set there.
        is_specific = path.parts[:1] and not (
            parse_split_name(path.parts[0]) or path.parts[0] == "images"
        )
        matches = (join_existing(base, path.parts) for base in bases if is_specific)
        return found or next(filter(None, matches), None)

    def read_metadata(self) -> YoloMetadata:
        """Return the class names and the number of keypoint values."""
        names = self._parse_names()
        if (raw_count := self._values.get("nc", "")) not in _NULL_VALUES:
            count = self._parse_integer("nc", raw_count)
            if names and len(names) != count:
                raise InputError(f"{self.path}: nc is {count}, but names has {len(names)}: {names}")
            names = names or [str(label) for label in range(count)]
        shape = self._values.get("kpt_shape") or ["0"]
        sides = shape if isinstance(shape, list) else [shape]
        field_count = math.prod(self._parse_integer("kpt_shape", side) for side in sides)
        return YoloMetadata(self.path, names, field_count)

    def has_classes(self) -> bool:
        """Return whether the file describes classes, unlike other YAML files."""
        return "names" in self._values or ("nc" in self._values and "train" in self._values)

    def _load_values(self) -> dict[str, Any]:
        # Typed and pasted files have tabs and no-break spaces where YAML requires spaces.
        text = read_text(self.path).expandtabs(2).replace("\xa0", " ")
        try:
            values = yaml.load(text, _StringLoader)
        except yaml.MarkedYAMLError as error:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            is_escape = "double-quoted" in (error.context or "")
            hint = "; put a Windows path in single quotes" if is_escape else ""
            raise InputError(
                f"{self.path}:{line_number}: not valid YAML: {error.problem}{hint}"
            ) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{self.path}: not valid YAML: {error}") from None
        if not isinstance(values, dict):
            raise InputError(
                f"{self.path} must have the keys train, val and names, each followed by a colon "
                f"and a space, got {values!r:.100}"
            )
        return {str(key): value for key, value in values.items()}

    def _parse_names(self) -> list[str]:
        names = self._values.get("names") or []
        if isinstance(names, dict):
            name_by_label = {self._parse_integer("a key of names", k): v for k, v in names.items()}
            if sorted(name_by_label) != list(range(len(names))):
                raise InputError(
                    f"{self.path}: the keys of names must be 0 to {len(names) - 1}, "
                    f"got {list(names)!r:.200}"
                )
            names = [name_by_label[label] for label in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(x, str) and x for x in names):
            raise InputError(
                f"{self.path}: names must be a list of names, or map each index to a name, "
                f"got {names!r:.100}"
            )
        return [name.strip() for name in names]

    def _parse_integer(self, name: str, value: Any) -> int:
        text = str(value)
        if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_CLASS_COUNT):
            raise InputError(
                f"{self.path}: {name} must be an integer from 0 to {MAX_CLASS_COUNT}, "
                f"got {value!r:.100}"
            )
        return int(text)


def find_data_configs(directory: Path) -> list[DataConfig]:
    """Return the `data.yaml` in `directory`, or else its other YAML files that describe classes."""
    paths = [x for x in list_entries(directory) if x.suffix.lower() in YAML_SUFFIXES]
    preferred_paths = [path for path in paths if path.stem.lower() in _PREFERRED_STEMS]
    configs = []
    for path in preferred_paths or paths:
        try:
            configs.append(DataConfig(path))
        except InputError:
            if preferred_paths:  # Any other YAML file may belong to an unrelated program.
                raise
    return [config for config in configs if preferred_paths or config.has_classes()]
