"""Finding the class names of YOLO label files, in the metadata of the tool that wrote them."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from focusops.data.files import describe_paths, list_entries
from focusops.data.formats.coco_document import CocoDocument
from focusops.data.formats.darknet import read_names_file
from focusops.data.formats.label_files import IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES
from focusops.data.formats.ultralytics import DataConfig, find_data_configs
from focusops.data.formats.yolo import MAX_CLASS_COUNT, YoloMetadata
from focusops.data.paths import find_entry
from focusops.data.splits import is_split_name
from focusops.errors import InputError

# Metadata is searched for this many levels above the label directory.
_MAX_PARENT_COUNT = 2
# A label directory is at most this many levels below `labels`.
_MAX_LABEL_DEPTH = 3
_NAMES_FILE_NAMES = ("classes.txt", "_darknet.labels")


def find_metadata(label_paths: list[Path]) -> YoloMetadata | None:
    """Return the class names for `label_paths`: from a `data.yaml`, or else the nearest file."""
    # A directory may contain several exports, whose class indices need not agree.
    directories = sorted({path.parent for path in label_paths})
    find_configs = cache(find_data_configs)
    candidates = (_find_directory_metadata(x, find_configs) for x in directories)
    return _select_unique(list({x.path: x for x in candidates if x}.values()))


def _find_directory_metadata(
    label_directory: Path, find_configs: Callable[[Path], list[DataConfig]]
) -> YoloMetadata | None:
    root = _find_dataset_root(label_directory)
    ancestors = [label_directory, *label_directory.parents]
    root_index = ancestors.index(root)
    ancestors = ancestors[: max(root_index, _MAX_PARENT_COUNT) + 1]
    for index, directory in enumerate(ancestors):
        # Above the data set's root, a YAML file may describe another data set.
        configs = [
            config
            for config in find_configs(directory)
            if config.has_classes() and (index <= root_index or _refers_to(config, root))
        ]
        if metadata := _select_unique([config.read_metadata() for config in configs]):
            return metadata
    for index, directory in enumerate(ancestors):
        if metadata := _read_nearby_names(directory, is_inside_dataset=index <= root_index):
            return metadata
    return None


def find_classes_file(label_directory: Path) -> YoloMetadata | None:
    """Return the names in the nearest `classes.txt`, the only source that version 1 runs had."""
    directories = (label_directory, *label_directory.parents[:_MAX_PARENT_COUNT])
    path = next(filter(Path.is_file, (x / "classes.txt" for x in directories)), None)
    return read_names_file(path) if path else None


def _find_dataset_root(label_directory: Path) -> Path:
    """Return the directory above the `labels` and split components of `label_directory`."""
    layout_names = LABEL_DIRECTORY_NAMES + IMAGE_DIRECTORY_NAMES
    ancestors = (label_directory, *label_directory.parents[:_MAX_LABEL_DEPTH])
    root = next((x.parent for x in ancestors if x.name.lower() in layout_names), label_directory)
    is_split = is_split_name(root.name) or fnmatch(root.name, "obj_*_data")
    return root.parent if is_split else root


def _refers_to(config: DataConfig, root: Path) -> bool:
    entries = (entry for entries in config.get_split_entries().values() for entry in entries)
    return any(path and path.is_relative_to(root) for path in map(config.resolve_entry, entries))


def _read_nearby_names(directory: Path, is_inside_dataset: bool) -> YoloMetadata | None:
    if not is_inside_dataset:
        paths = [directory / "classes.txt", directory / "obj.names"]
        return next(map(read_names_file, filter(Path.is_file, paths)), None)
    notes_path = find_entry(directory, "notes.json")
    paths = [
        path
        for path in list_entries(directory)
        if path.name.lower() in _NAMES_FILE_NAMES or path.suffix.lower() == ".names"
    ]
    metadata = _select_unique(list(map(read_names_file, paths)))
    notes = _read_label_studio_notes(notes_path) if notes_path else None
    # Only notes.json records gaps in the indices, but classes.txt is the one that users edit.
    has_gaps = notes and metadata and len(notes.class_names) > len(metadata.class_names)
    return notes if has_gaps else metadata or notes


def _read_label_studio_notes(path: Path) -> YoloMetadata | None:
    document = CocoDocument(path)
    if not isinstance(document.root, dict) or "categories" not in document.root:
        return None
    name_by_label = {}
    for label, (location, entry) in document.index_entries("categories", "name").items():
        if not isinstance(label, int) or not 0 <= label < MAX_CLASS_COUNT:
            raise InputError(f"{location}: id must be a class index, got {label!r:.100}")
        name_by_label[label] = str(entry["name"]).strip()
    labels = range(max(name_by_label, default=-1) + 1)
    return YoloMetadata(path, [name_by_label.get(label, f"unused-{label}") for label in labels])


def _select_unique(candidates: list[YoloMetadata]) -> YoloMetadata | None:
    if len({tuple(metadata.class_names) for metadata in candidates}) > 1:
        raise InputError(
            f"{describe_paths([metadata.path for metadata in candidates])} list different "
            "classes; pass one data set or its data.yaml, or remove the file that does not apply"
        )
    return candidates[0] if candidates else None
