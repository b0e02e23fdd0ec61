"""Host-to-device copies that do not synchronize."""

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the CPU to a CUDA device is asynchronous."""
    if not (tensor.is_cpu and device.type == "cuda") or torch.compiler.is_compiling():
        return tensor.to(device)
    # Only a copy from pinned memory is certain not to block the host.
    return tensor.pin_memory().to(device, non_blocking=True)
