"""Loading of pretrained weights into a model whose architecture or classes may differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from focusops._ops.spd_conv import space_to_depth
from focusops.errors import InputError
from focusops.models.detector import Detector
from focusops.models.head import ANCHORS_PER_CELL
from focusops.models.pretrained import (
    Layer,
    PretrainedWeights,
    extract_heads,
    extract_layers,
    get_canonical_name,
    group_layers,
)
from focusops.models.yolov5_weights import read_yolov5_weights
from focusops.nn import SPDConv

_ZIP_SIGNATURE = b"PK\3\4"
# Each anchor's first outputs are its box and its objectness, which every set of classes shares.
_SHARED_OUTPUT_COUNT = 5


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` loaded. `str` gives a summary.

    Attributes:
        path: The weights file.
        loaded_layers: The names of the modules of `model.network` that were loaded.
        skipped_layers: The names of those that keep their values.
        head_strides: The strides whose anchors, box outputs and objectness were loaded.
        loaded_labels: The model's labels whose outputs were loaded at those strides.
        class_count: The model's number of classes.
    """

    path: Path
    loaded_layers: list[str]
    skipped_layers: list[str]
    head_strides: list[int]
    loaded_labels: list[int]
    class_count: int

    def __str__(self) -> str:
        loaded, total = (
            Counter(name.partition(".")[0] for name in names)
            for names in (self.loaded_layers, self.loaded_layers + self.skipped_layers)
        )
        stages = ", ".join(f"{stage} {loaded[stage]}/{count}" for stage, count in total.items())
        head = (
            f"loaded anchors, boxes and objectness at strides {self.head_strides}, and "
            f"{len(self.loaded_labels)} of {self.class_count} classes"
            if self.head_strides
            else "not loaded"
        )
        return (
            f"Loaded {loaded.total()} of {total.total()} backbone and neck layers from "
            f"{self.path}\n  by stage: {stages}\n  head: {head}"
        )


def read_weights(path: Path) -> PretrainedWeights:
    """Read a focusops checkpoint or a YOLOv5 file. Its contents determine which it is."""
    try:
        with path.open("rb") as file:
            signature = file.read(len(_ZIP_SIGNATURE))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if signature == _ZIP_SIGNATURE:
        return read_yolov5_weights(path)
    # Only this format requires safetensors, which is an optional dependency.
    from focusops.models.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(path)
    model, config = checkpoint.model(), checkpoint.description
    return PretrainedWeights(
        extract_layers(model),
        extract_heads(model),
        list(config.classes),
        config.architecture,
        tuple(config.without),
    )


@torch.no_grad()
def load_weights(
    model: Detector,
    path: str | Path,
    *,
    class_names: Sequence[str] | None = None,
    verbose: bool = True,
) -> LoadReport:
    """Load every layer of a file that has the same position and shape in `model`.

    No code from the file runs, and YOLOv5 need not be installed.

    Args:
        model: Modified in place. Its device, dtype and mode are kept.
        path: A focusops checkpoint, or a YOLOv5 `.pt` file.
        class_names: The model's classes, in label order, which are matched to the file's by name.
            If either has no names, the classes are loaded by index if their numbers are equal.
        verbose: Print the report.

    Returns:
        A report of what was loaded.

    Raises:
        InputError: The file cannot be read, or no layer fits. `model` is then unchanged.
    """
    if not isinstance(model, Detector):
        raise TypeError(f"model must be a focusops.models.Detector, got {type(model).__name__}")
    if class_names is not None and len(class_names) != model.num_classes:
        raise ValueError(f"class_names must have {model.num_classes} names, got {len(class_names)}")
    path = Path(path)
    weights = read_weights(path)
    state_dict = model.network.state_dict()
    loaded_layers, skipped_layers = [], []
    for name, target in group_layers(state_dict).items():
        source = weights.layers.get(get_canonical_name(model, name), {})
        if isinstance(model.network.get_submodule(name), SPDConv):
            source = _expand_to_space_to_depth(source, target)
        if _get_shapes(source) == _get_shapes(target):
            state_dict.update({f"{name}.{key}": tensor for key, tensor in source.items()})
            loaded_layers.append(name)
        else:
            skipped_layers.append(name)
    if not loaded_layers:
        hint = f"; the file is a {weights.architecture}" if weights.architecture else ""
        raise InputError(f"no layer of {path} fits the model{hint}")
    model.network.load_state_dict(state_dict)
    strides, labels = _load_heads(model, weights, list(class_names or []))
    report = LoadReport(path, loaded_layers, skipped_layers, strides, labels, model.num_classes)
    if verbose:
        print(report, flush=True)
    return report


def _get_shapes(layer: Layer) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in layer.items() if tensor.ndim}


def _expand_to_space_to_depth(source: Layer, target: Layer) -> Layer:
    """Convert a 1x1 convolution that follows a strided one to its space-to-depth equivalent.

    A convolution with stride 2 computes the top-left pixel of each 2x2 block of the one with
    stride 1. So weights of 0 for the other three pixels preserve the pretrained function.
    """
    weight = source.get("conv.weight")
    if weight is None or weight.shape[2:] != (1, 1):
        return source
    expanded = space_to_depth(torch.nn.functional.pad(weight, (0, 1, 0, 1)), 2)
    is_match = expanded.shape == target["conv.weight"].shape
    return source | {"conv.weight": expanded} if is_match else source


def _load_heads(
    model: Detector, weights: PretrainedWeights, class_names: list[str]
) -> tuple[list[int], list[int]]:
    """Load the head at each stride that fits, and return those strides and the loaded labels."""
    strides: list[int] = []
    labels: dict[int, int] = {}
    for stride, target in extract_heads(model).items():
        source = weights.heads.get(stride)
        if (
            source is None
            or source["anchors"].shape != target["anchors"].shape
            or source["weight"].shape[1:] != target["weight"].shape[1:]
        ):
            continue
        source_count = len(source["bias"]) // ANCHORS_PER_CELL - _SHARED_OUTPUT_COUNT
        labels = _match_labels(class_names, model.num_classes, weights.class_names, source_count)
        target_rows, source_rows = (
            [*range(_SHARED_OUTPUT_COUNT), *(_SHARED_OUTPUT_COUNT + label for label in side)]
            for side in (labels.keys(), labels.values())
        )
        for key in ("weight", "bias"):
            rows = _split_anchors(source[key])[:, source_rows]
            _split_anchors(target[key])[:, target_rows] = rows.to(target[key])
        target["anchors"].copy_(source["anchors"])
        strides.append(stride)
    return strides, list(labels)


def _split_anchors(tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (ANCHORS_PER_CELL, -1))


def _match_labels(
    names: list[str], count: int, source_names: list[str], source_count: int
) -> dict[int, int]:
    """Return the file's label for each of the model's labels that it has."""
    # A data set without class names has numbers instead.
    if any(all(map(str.isdecimal, side)) for side in (names, source_names)):
        return {label: label for label in range(count)} if count == source_count else {}
    source_labels = {name: label for label, name in enumerate(source_names[:source_count])}
    return {label: source_labels[x] for label, x in enumerate(names) if x in source_labels}
