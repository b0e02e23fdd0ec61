"""The architectures by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from focusops._checks import check_choice
from focusops.models.architectures import FocusDet, Network, SFYOLOv5
from focusops.models.detector import Detector

_make_yolov5 = partial(FocusDet, space_to_depth=False, attention=False, bottom_focus=False)
_NETWORK_FACTORIES: dict[str, Callable[..., Network]] = {
    "focusdet": FocusDet,
    "sf-yolov5": partial(SFYOLOv5, "full"),
    "sf-yolov5l": partial(SFYOLOv5, "full", large=True),
    "sf-yolov5-p5": partial(SFYOLOv5, "p5"),
    "yolov5-n5": partial(SFYOLOv5, "n5"),
    "yolov5-pb": partial(SFYOLOv5, "pb"),
    "yolov5n": partial(_make_yolov5, width=64),
    "yolov5s": _make_yolov5,
}
NAMES = tuple(_NETWORK_FACTORIES)
ABLATIONS = ("space_to_depth", "attention", "bottom_focus")


def create(name: str, num_classes: int, **options: Any) -> Detector:
    """Build a randomly initialized model.

    Args:
        name: One of `NAMES`.
        num_classes: The number of classes, with no background class.
        **options: The keyword arguments of `Detector`. `"focusdet"` also takes `space_to_depth`,
            `attention` and `bottom_focus`; False disables that component.

    Returns:
        The model, on the CPU and in training mode.
    """
    check_choice("name", name, NAMES)
    ablations = {key: options.pop(key) for key in ABLATIONS if key in options}
    if ablations and name != "focusdet":
        raise ValueError(f"{', '.join(ablations)} applies only to 'focusdet', got {name!r}")
    return Detector(_NETWORK_FACTORIES[name](**ablations), num_classes, **options)
