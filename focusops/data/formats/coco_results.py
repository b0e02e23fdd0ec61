"""Reading and writing of detections as COCO results."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from focusops.data.annotations import AnnotationSet, CategoryIds
from focusops.data.formats.coco import parse_box
from focusops.data.formats.coco_document import CocoDocument, Id, normalize_id
from focusops.data.paths import split_path
from focusops.errors import InputError

Records = list[dict[str, Any]]


class Results(NamedTuple):
    """The detections in a set of images. Arrays take a tenth of the memory of COCO's records."""

    image_indices: np.ndarray  # [N], int64
    labels: np.ndarray  # [N], int64
    boxes: np.ndarray  # [N, 4], float64, xywh
    scores: np.ndarray  # [N], float64

    @classmethod
    def from_image(cls, image_index: int, result: dict[str, Tensor]) -> Self:
        """Convert the `boxes` (xyxy), `scores` and `labels` of one image, which are on the CPU."""
        boxes, scores = (result[name].numpy().astype(np.float64) for name in ("boxes", "scores"))
        boxes[:, 2:] -= boxes[:, :2]
        return cls(np.full(len(boxes), image_index), result["labels"].numpy().copy(), boxes, scores)

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Join any number of `parts`, and sort them stably by image."""
        empty = np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 4)), np.empty(0)
        results = cls(*map(np.concatenate, zip(empty, *parts, strict=True)))
        return results.select(np.argsort(results.image_indices, kind="stable"))

    def select(self, rows: np.ndarray) -> Self:
        """Return the detections that the mask or the indices in `rows` select."""
        return type(self)(*(column[rows] for column in self))

    def to_records(
        self, image_ids: Sequence[Id], category_ids: Sequence[Id] | Mapping[int, Id]
    ) -> Records:
        """Return COCO's records, given the id of each image index and of each label."""
        return [
            {
                "image_id": image_ids[index],
                "category_id": category_ids[label],
                "bbox": box,
                "score": score,
            }
            for index, label, box, score in zip(*(column.tolist() for column in self), strict=True)
        ]


def add_annotation_fields(records: Records) -> Records:
    """Give each of `records`, in place, the `id`, `area` and `iscrowd` of a COCO annotation."""
    for annotation_id, record in enumerate(records, start=1):
        record["id"] = annotation_id
        record.setdefault("area", record["bbox"][2] * record["bbox"][3])
        record.setdefault("iscrowd", 0)
    return records


def get_image_ids(dataset: AnnotationSet) -> list[Id]:
    """Return each sample's id in its COCO file or, in other formats, its relative file name."""
    return [
        name if sample.image_id is None else sample.image_id
        for sample, name in zip(dataset.samples, _get_file_names(dataset), strict=True)
    ]


def read_results(path: Path, dataset: AnnotationSet) -> Results:
    """Read the detections that any detector made on a data set.

    Args:
        path: A JSON list of COCO results, or an object with them as its `annotations`. The object's
            `images` and `categories` are matched to `dataset` by name, whatever their ids.
        dataset: The ground truth.

    Returns:
        The detections, with the sample indices and labels of `dataset`. As in pycocotools, those of
        other categories are omitted; their count is printed.

    Raises:
        InputError: A record is invalid, or its image is not in `dataset`.
    """
    document = CocoDocument(path)
    if isinstance(document.root, list):
        document.root = {"annotations": document.root}
    entries = list(document.iterate_entries("annotations", "image_id", "category_id", "score"))
    index_by_id = _map_image_ids(document, dataset)
    label_by_id = _map_category_ids(document, dataset)
    rows, unknown_ids = [], []
    for location, entry in entries:
        index = index_by_id.get(normalize_id(entry["image_id"]))
        if index is None:
            raise InputError(
                f"{location}: image_id {entry['image_id']!r} does not identify one image of "
                f"{dataset.source}, whose ids are like {get_image_ids(dataset)[0]!r}"
            )
        box, score = parse_box(location, entry), entry["score"]
        if isinstance(score, str) or not abs(score) <= sys.float_info.max:
            raise InputError(f"{location}: score must be a finite number, got {score!r:.100}")
        if min(box[2:]) < 0:
            raise InputError(f"{location}: bbox must not have a negative size, got {box}")
        if (label := label_by_id.get(normalize_id(entry["category_id"]))) is None:
            unknown_ids.append(entry["category_id"])
        else:
            rows.append([index, label, *box, score])
    if unknown_ids:
        print(
            f"{len(unknown_ids)} of {len(entries)} detections are not scored, because "
            f"{dataset.source} lacks their categories: {list(dict.fromkeys(unknown_ids))}",
            file=sys.stderr,
        )
    table = np.array(rows, np.float64).reshape(-1, 7)
    indices, labels = table[:, :2].T.astype(np.int64)
    return Results(indices, labels, table[:, 2:6], table[:, 6])


def _get_file_names(dataset: AnnotationSet) -> list[str]:
    """Return each image's path, relative to the deepest directory that contains them all."""
    paths = [Path(os.path.abspath(sample.image_path)) for sample in dataset.samples]
    directory = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(directory).as_posix() for path in paths]


def _map_image_ids(document: CocoDocument, dataset: AnnotationSet) -> dict[Id, int]:
    """Return the sample index for each normalized image id that `document` may use."""
    indices_by_name: dict[Id, set[int]] = defaultdict(set)
    for index, sample in enumerate(dataset.samples):
        names = _list_trailing_paths(os.path.abspath(sample.image_path))
        stem = Path(names[-1]).stem
        # A numeric stem could be taken for another image's id, so it counts only without ids.
        if sample.image_id is None or isinstance(normalize_id(stem), str):
            names.append(stem)
        for name in names:
            indices_by_name[normalize_id(name)].add(index)
    index_by_name: dict[Id, int] = {
        name: indices.pop() for name, indices in indices_by_name.items() if len(indices) == 1
    }
    index_by_name |= {name: index for index, name in enumerate(_get_file_names(dataset))}
    if "images" not in document.root:
        image_ids = map(normalize_id, get_image_ids(dataset))
        return index_by_name | {image_id: index for index, image_id in enumerate(image_ids)}
    id_by_index: dict[int, Id] = {}
    for image_id, (location, entry) in document.index_entries("images", "file_name").items():
        names = _list_trailing_paths(str(entry["file_name"]))
        for index in [index_by_name[name] for name in names if name in index_by_name][:1]:
            if id_by_index.setdefault(index, image_id) != image_id:
                raise InputError(
                    f"{location} and the image with id {id_by_index[index]!r} both match "
                    f"{dataset.samples[index].image_path}"
                )
    return {image_id: index for index, image_id in id_by_index.items()}


def _list_trailing_paths(path: str) -> list[str]:
    """Return `["a/b.jpg", "b.jpg"]` for the POSIX or Windows `path` a/b.jpg."""
    parts = split_path(path)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _map_category_ids(document: CocoDocument, dataset: AnnotationSet) -> dict[Id, int]:
    """Return the label for each normalized category id that `document` may use."""
    label_by_name = {name: label for label, name in enumerate(dataset.classes)}
    if "categories" not in document.root:
        # Several categories of a COCO file may have one name.
        names = dataset.name_by_category_id or {key: name for name, key in dataset.classes.items()}
        return {
            normalize_id(key): label_by_name[name]
            for key, name in names.items()
            if name in label_by_name
        }
    name_by_id = {
        category_id: str(entry["name"]).strip()
        for category_id, (_, entry) in document.index_entries("categories", "name").items()
    }
    # The file's categories are its detector's classes, so they are matched as a checkpoint's are.
    classes: CategoryIds = {name: category_id for category_id, name in name_by_id.items()}
    indexed_dataset = replace(dataset, samples=[], category_ids={**label_by_name})
    labels = indexed_dataset.remap_labels(classes).category_ids
    return {key: int(labels[name]) for key, name in name_by_id.items() if name in labels}
