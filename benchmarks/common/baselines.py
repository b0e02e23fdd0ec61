"""Building blocks of the OpenVINO, `torch.compile` and `conv2d` baselines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The formula alone: `reference.box_siou` adds format conversion and NaN handling, which would
# slow the baseline.
from focusops.reference.box_iou import compute_similarity


def compile_openvino_model(model: Any) -> Any:
    """Compile an `openvino.Model` for the CPU, in float32 and with torch's thread count."""
    import openvino

    config = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    return openvino.Core().compile_model(model, "CPU", config)


def compile_static(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into one graph for each input shape."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def compute_pairwise_siou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the `[N, M]` SIoU matrix of xyxy boxes in plain PyTorch."""
    return compute_similarity(boxes1[:, None], boxes2, "siou")


def compute_mean_siou_loss(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the mean SIoU loss of aligned xyxy boxes in plain PyTorch."""
    return (1 - compute_similarity(boxes1, boxes2, "siou")).mean()


def compute_gradient(
    loss: Callable[[Tensor, Tensor], Tensor], boxes1: Tensor, boxes2: Tensor
) -> Tensor:
    """Run the forward and backward pass of `loss`, and return the gradient of `boxes1`."""
    return torch.autograd.grad(loss(boxes1, boxes2), boxes1)[0]


def to_strided_weight(weight: Tensor) -> Tensor:
    """Convert a `[K, 4C, k, k]` SPD-Conv weight to that of the equivalent stride-2 convolution."""
    # The "spd" channel order is (dx, dy, channel), and `pixel_shuffle` takes (channel, dy, dx).
    reordered = weight.unflatten(1, (2, 2, -1)).transpose(1, 3).flatten(1, 3)
    return functional.pixel_shuffle(reordered, 2)
