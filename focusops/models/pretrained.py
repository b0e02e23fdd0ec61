"""Weights in a form that is independent of the architecture and of the file format."""

from dataclasses import dataclass

from torch import Tensor

from focusops.models.detector import Detector

# The tensors of one convolution and its BatchNorm, by their keys within that layer.
Layer = dict[str, Tensor]


@dataclass(frozen=True)
class PretrainedWeights:
    """The contents of a weights file.

    Attributes:
        layers: The layers of the backbone and neck, by the names of `get_canonical_name`.
        heads: The `weight`, `bias` and `anchors` (in pixels) of the head at each stride.
        class_names: In label order. It is empty if the file has none.
        architecture: The member of `NAMES` that the file was trained as, if any.
        without: The members of `ABLATIONS` that were disabled.
    """

    layers: dict[str, Layer]
    heads: dict[int, Layer]
    class_names: list[str]
    architecture: str | None = None
    without: tuple[str, ...] = ()


def group_layers(state_dict: dict[str, Tensor]) -> dict[str, Layer]:
    """Group `state_dict` by layer. A convolution and its BatchNorm are only valid together."""
    layers: dict[str, Layer] = {}
    for key, tensor in state_dict.items():
        name = key.rpartition(".")[0].removesuffix(".conv").removesuffix(".bn")
        layers.setdefault(name, {})[key[len(name) + 1 :]] = tensor
    return layers


def get_canonical_name(model: Detector, name: str) -> str:
    """Return the name that the layer `name` of `model.network` has in every architecture."""
    for prefix, canonical_prefix in model.network.canonical_prefixes.items():
        if f"{name}.".startswith(f"{prefix}."):
            return canonical_prefix + name.removeprefix(prefix)
    return name


def extract_layers(model: Detector) -> dict[str, Layer]:
    """Return the `layers` field of `PretrainedWeights` for `model`."""
    layers = group_layers(model.network.state_dict())
    return {get_canonical_name(model, name): layer for name, layer in layers.items()}


def extract_heads(model: Detector) -> dict[int, Layer]:
    """Return the `heads` field of `PretrainedWeights`, which shares memory with `model`."""
    return {
        stride: {**conv.state_dict(), "anchors": anchors}
        for stride, conv, anchors in zip(model.strides, model.head, model.anchors, strict=True)
    }
