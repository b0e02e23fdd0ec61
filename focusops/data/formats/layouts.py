"""Recognizing the format and the splits of the data set at a path."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

from focusops.data.files import describe_paths, is_output_directory, list_entries
from focusops.data.formats.coco import read_coco
from focusops.data.formats.coco_document import CocoDocument
from focusops.data.formats.coco_images import find_coco_images
from focusops.data.formats.darknet import DarknetConfig, is_image_list, read_image_list
from focusops.data.formats.label_files import ImageSelection
from focusops.data.formats.text_layouts import (
    has_label_files,
    make_config_layout,
    make_directory_layout,
    make_split,
    select_directory,
)
from focusops.data.formats.ultralytics import YAML_SUFFIXES, DataConfig, find_data_configs
from focusops.data.formats.wider_face import read_faces, read_wider_face
from focusops.data.paths import IMAGE_OPTIONS_HINT, make_absolute
from focusops.data.splits import Layout, Split, find_split_name, is_split_name, parse_split_name
from focusops.errors import InputError

# COCO's other tasks keep their files beside the instances files.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def find_layout(path: Path, image_directory: Path | None, require_images: bool = True) -> Layout:
    """Locate the splits of a data set. The arguments are as in `read_dataset`."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if image_directory and not image_directory.is_dir():
        raise InputError(f"{image_directory} must be a directory of images")
    image_directory = make_absolute(image_directory) if image_directory else None
    suffix = path.suffix.lower()
    if path.is_dir():
        return _find_directory_layout(make_absolute(path), image_directory, require_images)
    if suffix in YAML_SUFFIXES:
        return make_config_layout(DataConfig(path), image_directory)
    if suffix == ".data":
        return make_config_layout(DarknetConfig(path), image_directory)
    if suffix in (".json", ".txt"):
        return Layout({None: _make_file_split(path, image_directory, require_images)})
    raise InputError(
        f"{path} must be a data.yaml, an obj.data, a COCO .json, a .txt list of images, a WIDER "
        "FACE .txt, or a directory" + ("; extract the archive first" if suffix == ".zip" else "")
    )


def _make_file_split(path: Path, image_directory: Path | None, require_images: bool) -> Split:
    if path.suffix.lower() == ".json":
        return Split(
            partial(read_coco, path, image_directory, require_images),
            lambda: find_coco_images(CocoDocument(path), image_directory),
        )
    if is_image_list(path):
        path = make_absolute(path)
        return make_split(
            lambda: ImageSelection(read_image_list(path, path.parent, image_directory))
        )
    arguments = path, image_directory
    return Split(partial(read_wider_face, *arguments), partial(read_faces, *arguments))


def _find_directory_layout(
    directory: Path, image_directory: Path | None, require_images: bool
) -> Layout:
    if config := _find_config(directory):
        layout = make_config_layout(config, image_directory)
        # A stale file is not an error if the directory can be read without it.
        if any(layout.list_images(name) for name in layout.splits):
            return layout
    selection = select_directory(directory, image_directory)
    if has_label_files(selection):
        layout = make_directory_layout(selection)
        return _apply_image_lists(layout, directory, image_directory)
    if label_paths := _find_coco_files(directory) or _find_wider_face_files(directory):
        return _make_files_layout(directory, label_paths, image_directory, require_images)
    if config:
        return make_config_layout(config, image_directory)
    if selection.directory_by_image:
        return make_directory_layout(selection)
    raise InputError(f"{image_directory or directory} contains no images; {IMAGE_OPTIONS_HINT}")


def _find_config(directory: Path) -> DataConfig | DarknetConfig | None:
    configs: list[DataConfig | DarknetConfig] = [*find_data_configs(directory)]
    configs = configs or [DarknetConfig(x) for x in list_entries(directory) if x.name == "obj.data"]
    configs = [config for config in configs if config.get_split_entries()]
    if len(configs) > 1:
        paths = describe_paths([config.path for config in configs])
        raise InputError(f"{directory} has several configurations; pass one of {paths}")
    return configs[0] if configs else None


def _apply_image_lists(layout: Layout, directory: Path, image_directory: Path | None) -> Layout:
    """Divide a `layout` without splits by the train.txt and val.txt in `directory`, if any."""
    list_paths = [
        path
        for path in list_entries(directory)
        if path.suffix.lower() == ".txt" and is_split_name(path.stem) and is_image_list(path)
    ]
    if None not in layout.splits or "train" not in (parse_split_name(x.stem) for x in list_paths):
        return layout
    divided_layout = _make_files_layout(directory, list_paths, image_directory, require_images=True)
    listed_paths = (
        path for name in divided_layout.splits for path in divided_layout.list_images(name)
    )
    if unlisted_paths := sorted(set(layout.list_images(None)).difference(listed_paths)):
        divided_layout.warnings.append(
            f"{len(unlisted_paths)} images are in no split's list, and are skipped: "
            + describe_paths(unlisted_paths)
        )
    return divided_layout


def _find_coco_files(directory: Path) -> list[Path]:
    split_directories = [
        path
        for path in list_entries(directory)
        if parse_split_name(path.name)
        and path.is_dir()
        and not is_output_directory(path, os.listdir(path))
    ]
    return [
        path
        for parent in (directory, *split_directories)
        for path in (*list_entries(parent), *list_entries(parent / "annotations"))
        if path.suffix.lower() == ".json"
        and not path.name.startswith(_OTHER_TASK_PREFIXES)
        and _has_coco_sections(path)
    ]


def _has_coco_sections(path: Path) -> bool:
    """Tell a label file from other JSON files, without the cost of parsing it."""
    data = path.read_bytes().replace(b"\0", b"")  # This also covers UTF-16.
    return b'"images"' in data and b'"annotations"' in data


def _find_wider_face_files(directory: Path) -> list[Path]:
    paths = (*list_entries(directory), *list_entries(directory / "wider_face_split"))
    return [path for path in paths if path.name.lower().endswith("_bbx_gt.txt")]


def _make_files_layout(
    directory: Path, label_paths: list[Path], image_directory: Path | None, require_images: bool
) -> Layout:
    """Return one split for each of `label_paths`, named after the file or its directory."""
    paths_by_split = defaultdict[str | None, list[Path]](list)
    for path in label_paths:
        paths_by_split[find_split_name(path.relative_to(directory).with_suffix("").parts)].append(
            path
        )
    skipped_paths = paths_by_split.pop(None, []) if len(paths_by_split) > 1 else []
    for paths in paths_by_split.values():
        if len(paths) > 1:
            raise InputError(
                f"{directory} has several label files; pass one of {describe_paths(paths)}"
            )
    splits = {
        name: _make_file_split(path, image_directory, require_images)
        for name, (path,) in paths_by_split.items()
    }
    warning = f"label files that name no split are skipped: {describe_paths(skipped_paths)}"
    return Layout(splits, is_inferred=True, warnings=[warning] if skipped_paths else [])
