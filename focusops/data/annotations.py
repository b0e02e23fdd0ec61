"""The in-memory representation that every label format is read into."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from focusops._types import CategoryIds
from focusops.errors import InputError

# The label of an ignore region that applies to every class.
ALL_CLASSES = -1
# A normalized box may extend past the image, but a larger coordinate must be in pixels.
MAX_NORMALIZED_COORDINATE = 1.5


class Annotation(NamedTuple):
    """One labeled box.

    Attributes:
        box: xyxy, in pixels of the EXIF-transposed image, clipped to it.
        label: The class index, or `ALL_CLASSES`.
        is_ignored: Marks an ignore region. Evaluation does not count detections that match it.
        xywh: The top-left corner and the size as the label file has them, without clipping.
        area: COCO's `area` field, or else the area of `xywh`.
        is_other: Marks VisDrone's category "others": an object of none of the classes.
        is_crowd: COCO's `iscrowd` field. Its `ignore` field sets only `is_ignored`.
    """

    box: tuple[float, float, float, float]
    label: int
    is_ignored: bool = False
    xywh: tuple[float, float, float, float] | None = None
    area: float | None = None
    is_other: bool = False
    is_crowd: bool = False


@dataclass
class Sample:
    """One image file and its annotations.

    Attributes:
        image_path: The image file.
        image_size: (width, height), after EXIF transposition.
        annotations: The objects and the ignore regions.
        image_id: The id in a COCO file. Other formats have none.
        empty_annotations: Boxes with no area inside the image. They cannot be trained on, but
            COCO's evaluation counts them.
    """

    image_path: Path
    image_size: tuple[int, int]
    annotations: list[Annotation] = field(default_factory=list)
    image_id: int | str | None = None
    empty_annotations: list[Annotation] = field(default_factory=list)

    def add_annotation(
        self,
        xywh: list[float],
        label: int,
        location: str,
        is_ignored: bool = False,
        *,
        area: float | None = None,
        is_other: bool = False,
        is_crowd: bool = False,
        allow_outside: bool = False,
    ) -> None:
        """Clip a box to the image and append it to `annotations`.

        A box with zero area goes to `empty_annotations`, because public data sets contain a few.

        Args:
            xywh: The top-left corner and the size, in pixels.
            label: The class index, or `ALL_CLASSES`.
            location: The file and line of the box, for error messages.
            is_ignored: Marks the box as an ignore region.
            area: As in `Annotation`.
            is_other: As in `Annotation`.
            is_crowd: As in `Annotation`.
            allow_outside: Treats a box outside the image as one with zero area.

        Raises:
            InputError: The size is negative, or the box lies outside the image.
        """
        x, y, w, h = xywh
        width, height = self.image_size
        if w < 0 or h < 0:
            raise InputError(
                f"{location}: a box's width and height must not be negative, got {w:g} x {h:g}"
            )
        is_outside = x > width or y > height or x + w < 0 or y + h < 0
        if w and h and is_outside and not allow_outside:
            raise InputError(
                f"{location}: the box lies outside {self.image_path}, which is {width} x {height}"
            )
        box = max(x, 0), max(y, 0), min(x + w, width), min(y + h, height)
        area = w * h if area is None else area
        has_area = box[2] > box[0] and box[3] > box[1]
        annotations = self.annotations if has_area else self.empty_annotations
        annotations.append(
            Annotation(box, label, is_ignored, (x, y, w, h), area, is_other, is_crowd)
        )

    def get_objects(self) -> list[Annotation]:
        """Return the annotations that are not ignore regions."""
        return [annotation for annotation in self.annotations if not annotation.is_ignored]


@dataclass
class AnnotationSet:
    """The samples of a data set, and the classes that their labels index.

    Attributes:
        samples: One per image.
        classes: The category id of each class name, in label order.
        format: "coco", "yolo", "visdrone" or "wider_face".
        split: The name of the split that was selected, or None if `source` has no splits.
        source: The path that the user gave.
        warnings: One message for each kind of input that was skipped or is suspicious.
        category_ids: The label file's own id for each name in `classes` that it has. It differs
            from `classes` only after `remap_labels`.
        name_by_category_id: Every category of a COCO file, where several may share a name.
        is_inferred: The split was recognized by its name, and not listed by the user.
    """

    samples: list[Sample]
    classes: CategoryIds
    format: str = "coco"
    split: str | None = None
    source: Path | None = field(default=None, compare=False)
    warnings: list[str] = field(default_factory=list)
    category_ids: CategoryIds = field(default_factory=dict)
    name_by_category_id: dict[int | str, str] = field(default_factory=dict)
    is_inferred: bool = False

    def __post_init__(self) -> None:
        self.category_ids = self.category_ids or self.classes

    def remap_labels(self, classes: CategoryIds) -> Self:
        """Renumber the labels to those of a model.

        Args:
            classes: The classes of the model, in its label order. They are matched by name, or by
                index if the model's names are all numbers.

        Returns:
            A copy whose labels index `classes`.

        Raises:
            InputError: An annotation's class is not in `classes`.
        """
        names, model_names = list(self.classes), list(classes)
        new_labels = self._match_classes(model_names)

        def remap_label(annotation: Annotation) -> Annotation:
            if annotation.label not in new_labels:
                hint = "; name the classes in a data.yaml or a classes.txt"
                raise InputError(
                    f"class {names[annotation.label]!r} is not among the model's: {model_names}"
                    + (hint if are_numbers(names) else "")
                )
            return annotation._replace(label=new_labels[annotation.label])

        category_ids = {
            model_names[new_label]: self.category_ids[names[label]]
            for label, new_label in new_labels.items()
            if names[label] in self.category_ids
        }
        new_labels[ALL_CLASSES] = ALL_CLASSES
        samples = [
            replace(
                sample,
                annotations=list(map(remap_label, sample.annotations)),
                empty_annotations=[
                    remap_label(x) for x in sample.empty_annotations if x.label in new_labels
                ],
            )
            for sample in self.samples
        ]
        return replace(self, samples=samples, classes=classes, category_ids=category_ids)

    def _match_classes(self, model_names: list[str]) -> dict[int, int]:
        """Return the model's label for each label of this data set that the model has."""
        names = list(self.classes)
        is_index_sequence = model_names == [str(label) for label in range(len(model_names))]
        # Numbers can be real names, such as digits, unless they came from YOLO's class indices.
        has_same_names = set(names) <= set(model_names) and not (
            is_index_sequence and self.format == "yolo"
        )
        if are_numbers(model_names) and names != model_names and not has_same_names:
            print(
                "The model's class names are all numbers, so classes are matched by index: "
                + ", ".join(map(" = ".join, zip(model_names, names, strict=False))),
                file=sys.stderr,
            )
            return {label: label for label in range(min(len(names), len(model_names)))}
        label_by_name = {name: label for label, name in enumerate(model_names)}
        return {
            label: label_by_name[name] for label, name in enumerate(names) if name in label_by_name
        }


def are_numbers(class_names: list[str]) -> bool:
    """Return whether `class_names` are all numbers, as in a YOLO data set without metadata."""
    return all(map(str.isdecimal, class_names))


def compute_bounds(coordinates: list[float]) -> list[float]:
    """Return the xywh box around a polygon whose `coordinates` alternate between x and y."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
