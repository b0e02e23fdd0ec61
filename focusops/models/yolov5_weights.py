"""Conversion of YOLOv5's `.pt` files to this package's layer names and layouts."""

import re
from pathlib import Path

import torch

from focusops._ops.spd_conv import space_to_depth
from focusops.errors import InputError
from focusops.models.pickle_reader import extract_state_dict, read_pickle
from focusops.models.pretrained import Layer, PretrainedWeights, group_layers

# The canonical name of each of YOLOv5's numbered modules. The missing numbers have no weights.
_BACKBONE_CONVS = {0: "c2.0", 1: "c2.1.0", 3: "c3.0", 5: "c4.0", 7: "t5.0.0"}
_BACKBONE_C3S = {2: "c2.1.1", 4: "c3.1", 6: "c4.1", 8: "t5.0.1"}
_NECK_CONVS = {10: "t5.3", 14: "t4.1", 18: "p4.shrink", 21: "p5.shrink"}
_NECK_C3S = {13: "t4.0", 17: "p3", 20: "p4.c3", 23: "p5.c3"}
_SPPF_MODULE, _DETECT_MODULE = "model.9", "model.24"
_STRIDES = 8, 16, 32
_ARCHITECTURE_BY_STEM_CHANNELS = {16: "yolov5n", 32: "yolov5s"}


def read_yolov5_weights(path: Path) -> PretrainedWeights:
    """Read a YOLOv5 checkpoint or state dict, without YOLOv5 and without running its code.

    Args:
        path: A `.pt` file. If it has an EMA of the weights, that is read, as in YOLOv5.

    Returns:
        The layers that have a counterpart in this package.

    Raises:
        InputError: The file is corrupt, or contains no YOLOv5 model.
    """
    model = read_pickle(path)
    if isinstance(model, dict):
        model = next((model[key] for key in ("ema", "model") if model.get(key) is not None), model)
    try:
        state_dict = extract_state_dict(model)
        for key, tensor in state_dict.items():
            if not tensor.isfinite().all():
                raise InputError(f"{path} is corrupt: {key} has values that are not finite")
        modules = group_layers({key: tensor.detach() for key, tensor in state_dict.items()})
        layers, heads = _convert_layers(modules), _convert_heads(modules)
        names = getattr(model, "names", [])
        if isinstance(names, dict):
            names = [names[label] for label in range(len(names))]
        architecture = _ARCHITECTURE_BY_STEM_CHANNELS.get(len(layers["c2.0"]["conv.weight"]))
        return PretrainedWeights(layers, heads, list(map(str, names)), architecture)
    except InputError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is neither a YOLOv5 model nor a focusops checkpoint ({error!r})"
        ) from None


def _convert_layers(modules: dict[str, Layer]) -> dict[str, Layer]:
    # The variants with other strides, such as yolov5s6, number their necks differently.
    has_default_neck = any(f"{name}.".startswith(f"{_DETECT_MODULE}.") for name in modules)
    convs = _BACKBONE_CONVS | (_NECK_CONVS if has_default_neck else {})
    c3s = _BACKBONE_C3S | (_NECK_C3S if has_default_neck else {})
    layers = {name: modules.get(f"model.{index}", {}) for index, name in convs.items()}
    layers["c2.0"] = _convert_stem(modules)
    for index, name in c3s.items():
        if f"model.{index}.cv3" in modules:
            layers |= _convert_c3(modules, f"model.{index}", name)
    if f"{_SPPF_MODULE}.cv3" not in modules:  # Before release 6.0, this module was a C3.
        layers["t5.2.narrow"] = modules.get(f"{_SPPF_MODULE}.cv1", {})
        layers["t5.2.join"] = modules.get(f"{_SPPF_MODULE}.cv2", {})
    return {name: layer for name, layer in layers.items() if layer}


def _convert_stem(modules: dict[str, Layer]) -> Layer:
    """Return the stem as a 3x3 convolution of the space-to-depth view."""
    if "model.0.conv" in modules:  # Before release 6.0, the stem was `Focus`, which is that.
        return modules["model.0.conv"]
    stem = modules["model.0"]
    if stem["conv.weight"].shape[2:] != (6, 6):
        raise ValueError(f"the first convolution has shape {list(stem['conv.weight'].shape)}")
    return stem | {"conv.weight": space_to_depth(stem["conv.weight"], 2)}


def _convert_c3(modules: dict[str, Layer], source: str, name: str) -> dict[str, Layer]:
    main, shortcut = modules[f"{source}.cv1"], modules[f"{source}.cv2"]
    split = {key: torch.cat([x, shortcut[key]]) if x.ndim else x for key, x in main.items()}
    layers = {f"{name}.split": split, f"{name}.join": modules[f"{source}.cv3"]}
    for module_name, layer in modules.items():
        if match := re.fullmatch(rf"{re.escape(source)}\.m\.(\d+)\.cv([12])", module_name):
            layers[f"{name}.bottlenecks.{match[1]}.body.{int(match[2]) - 1}"] = layer
    return layers


def _convert_heads(modules: dict[str, Layer]) -> dict[int, Layer]:
    anchors = modules.get(_DETECT_MODULE, {}).get("anchors")
    if anchors is None:
        return {}
    # YOLOv5 stores its anchors in cells.
    return {
        stride: modules[f"{_DETECT_MODULE}.m.{level}"] | {"anchors": cells.float() * stride}
        for level, (stride, cells) in enumerate(zip(_STRIDES, anchors, strict=True))
    }
