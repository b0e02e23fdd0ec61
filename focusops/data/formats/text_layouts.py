"""Locating the splits of data sets that have one label file per image: YOLO and VisDrone."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.files import describe_paths, list_files
from focusops.data.formats.class_names import find_metadata
from focusops.data.formats.darknet import DarknetConfig, read_image_list
from focusops.data.formats.label_files import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    ImageSelection,
    LabelFiles,
    find_label_files,
    replace_directory,
)
from focusops.data.formats.text import split_floats
from focusops.data.formats.ultralytics import DataConfig
from focusops.data.formats.visdrone import CLASS_NAMES, read_visdrone
from focusops.data.formats.yolo import YoloMetadata, read_yolo
from focusops.data.image_files import IMAGE_SUFFIXES
from focusops.data.paths import IMAGE_OPTIONS_HINT, find_entry, relocate_path
from focusops.data.splits import Layout, MissingSplitError, Split, find_split_name, is_split_name
from focusops.errors import InputError

_VISDRONE_ROW_PATTERN = re.compile(r"-?\d+(,\s*-?\d+){7}")
_YOLO_FIELD_COUNT = 5


def make_split(
    select_images: Callable[[], ImageSelection], config: DataConfig | DarknetConfig | None = None
) -> Split:
    """Return the split of the images that `select_images` returns, with the classes of `config`."""
    return Split(
        lambda: _read_selection(select_images(), config.read_metadata() if config else None),
        lambda: select_images().directory_by_image,
    )


def make_config_layout(config: DataConfig | DarknetConfig, image_directory: Path | None) -> Layout:
    """Return the splits that a `data.yaml` or an `obj.data` names."""
    entries_by_split = config.get_split_entries()
    if not entries_by_split:
        raise InputError(f"{config.path} has no train or val key with the path of the images")
    splits: dict[str | None, Split] = {
        name: make_split(partial(_select_entries, config, name, entries, image_directory), config)
        for name, entries in entries_by_split.items()
    }
    return Layout(splits)


def select_directory(directory: Path, image_directory: Path | None) -> ImageSelection:
    """Select every image of `directory`, or of `image_directory` with the labels in `directory`."""
    image_root = image_directory or directory
    if not image_directory and not list_files(directory, IMAGE_SUFFIXES):
        # `directory` may be the label directory of an `images` directory.
        image_root = replace_directory(directory, LABEL_DIRECTORY_NAMES, "images") or directory
    root = directory
    if image_root.is_relative_to(directory) and _has_image_component(image_root, directory):
        root = image_root
    elif image_root != directory and any(find_entry(directory, x) for x in LABEL_DIRECTORY_NAMES):
        root = directory if _is_dataset_root(image_root) else directory / "images"
    paths = list_files(image_root, IMAGE_SUFFIXES) if image_root.is_dir() else []
    return ImageSelection({x: root / x.parent.relative_to(image_root) for x in paths}, [root])


def make_directory_layout(selection: ImageSelection) -> Layout:
    """Divide the result of `select_directory` into splits, by the names of its directories."""
    (root,) = selection.roots
    directory_by_image = selection.directory_by_image
    directories = set(directory_by_image.values())
    # Beside an `images` directory, other pictures are masks, previews or figures.
    directories = {x for x in directories if _has_image_component(x, root)} or directories
    split_by_directory = _assign_splits(directories, root)

    images_by_split, skipped_paths = defaultdict[str | None, dict[Path, Path]](dict), []
    for image_path, directory in directory_by_image.items():
        if directory in split_by_directory:
            images_by_split[split_by_directory[directory]][image_path] = directory
        else:
            skipped_paths.append(image_path)
    warning = (
        f"{len(skipped_paths)} images are outside the image directories of the splits, and are "
        f"skipped: {describe_paths(skipped_paths)}"
    )
    splits = {
        name: make_split(partial(ImageSelection, images, [root], name))
        for name, images in images_by_split.items()
    }
    return Layout(splits, is_inferred=True, warnings=[warning] if skipped_paths else [])


def has_label_files(selection: ImageSelection) -> bool:
    """Return whether any image of `selection` has a label file."""
    names = (*LABEL_DIRECTORY_NAMES, None)
    return any(find_label_files(selection, name).get_paths() for name in names)


def _assign_splits(directories: set[Path], root: Path) -> dict[Path, str | None]:
    """Return the split of each directory under `root`. One that belongs to no split is omitted."""
    parts_by_directory = {x: x.relative_to(root).parts for x in directories}
    splits = {x: find_split_name(parts) for x, parts in parts_by_directory.items()}
    names = set(splits.values())
    has_exact_name = any(any(map(is_split_name, parts)) for parts in parts_by_directory.values())
    if "train" not in names and has_exact_name:
        return {x: split or "train" for x, split in splits.items()}
    if len(names - {None}) > 1:
        return {x: split for x, split in splits.items() if split}
    return dict.fromkeys(directories) if None in names else splits


def _has_image_component(directory: Path, root: Path) -> bool:
    return any(part.lower() in IMAGE_DIRECTORY_NAMES for part in directory.relative_to(root).parts)


def _is_dataset_root(directory: Path) -> bool:
    return any(find_entry(directory, name) for name in IMAGE_DIRECTORY_NAMES)


def _select_entries(
    config: DataConfig | DarknetConfig, split: str, entries: list[str], image_directory: Path | None
) -> ImageSelection:
    selection = ImageSelection({})
    for entry in entries:
        path = config.resolve_entry(entry)
        if path and path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
            part = ImageSelection({path: path.parent})
        elif path and path.is_file():
            root = config.resolve_entry(".") or config.path.parent
            root = root if path.is_relative_to(root) else path.parent
            part = ImageSelection(read_image_list(path, root, image_directory))
        elif image_directory:
            part = _select_moved_images(config, entry, path, image_directory)
        else:
            part = select_directory(path, None) if path else ImageSelection({})
        if not part.directory_by_image:
            raise MissingSplitError(
                f"{config.path}: {split} is {entry!r}, which has no images under "
                f"{path or image_directory or config.path.parent}; {IMAGE_OPTIONS_HINT}"
            )
        selection.directory_by_image |= part.directory_by_image
        selection.roots += part.roots
    return selection


def _select_moved_images(
    config: DataConfig | DarknetConfig, entry: str, path: Path | None, image_directory: Path
) -> ImageSelection:
    """Select the images of one `entry` in `image_directory`: a data set's root, or that split."""
    moved_path = relocate_path(image_directory, entry)
    label_entry = re.sub(r"(?i)images(?!.*images)", "labels", entry)
    label_directory = path or config.resolve_entry(label_entry)
    if not moved_path and not label_directory:
        return ImageSelection({})
    if moved_path and has_label_files(selection := select_directory(moved_path, None)):
        return selection
    return select_directory(label_directory or image_directory, moved_path or image_directory)


def _read_selection(selection: ImageSelection, metadata: YoloMetadata | None) -> AnnotationSet:
    annotation_files = find_label_files(selection, "annotations")
    has_annotations = bool(annotation_files.get_paths())
    is_visdrone = has_annotations and not _has_yolo_rows(annotation_files)
    # VisDrone's own files have the class names and ignore regions that a YOLO conversion loses.
    # A data.yaml with other classes describes the conversion, though.
    if is_visdrone and (not metadata or metadata.class_names in ([], list(CLASS_NAMES))):
        return read_visdrone(annotation_files)
    files = find_label_files(selection, "labels")
    if not files.get_paths():
        files = annotation_files if has_annotations else find_label_files(selection, None)
    if not (label_paths := files.get_paths()):
        image_paths = list(selection.directory_by_image)
        raise InputError(
            f"no image has a .txt file of the same name in labels/, in annotations/ or in "
            f"{selection.directory_by_image[image_paths[0]]}: {describe_paths(image_paths)}; the "
            "supported formats are YOLO, COCO, VisDrone and WIDER FACE"
        )
    is_in_annotations = label_paths[0].parent.name == "annotations" and not _has_yolo_rows(files)
    if is_in_annotations or _VISDRONE_ROW_PATTERN.fullmatch(files.read_first_row()):
        return read_visdrone(files)
    has_names = metadata and metadata.class_names
    return read_yolo(files, metadata if has_names else find_metadata(label_paths) or metadata)


def _has_yolo_rows(files: LabelFiles) -> bool:
    return len(split_floats(files.read_first_row())) == _YOLO_FIELD_COUNT
