"""Records what a call would launch on a GPU, and where it would synchronize, without a GPU."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# These only allocate or describe a tensor.
NON_KERNEL_OPS = {
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten._unsafe_view,
    aten.new_empty_strided,
    aten.promote_types,
}
# Their result, or its shape, depends on values that the host must read.
SYNCHRONIZING_OPS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_}


@dataclass
class Record:
    kernels: list[str] = field(default_factory=list)
    synchronizations: list[str] = field(default_factory=list)
    host_to_device_copy_count: int = 0


class OpRecorder(TorchDispatchMode):
    def __init__(self, record, device):
        super().__init__()
        self.record, self.device = record, torch.device(device)

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        packet = op.overloadpacket
        has_mask_index = packet in INDEXING_OPS and any(
            index is not None and index.dtype is torch.bool for index in args[1]
        )
        tensors = [x for x in (*args, result) if isinstance(x, torch.Tensor)]
        if tensors and all(x.device != self.device for x in tensors):
            return result
        if packet in SYNCHRONIZING_OPS or has_mask_index:
            self.record.synchronizations.append(packet.__name__)
        elif packet is aten._to_copy and args[0].device != result.device:
            self.record.host_to_device_copy_count += 1
        elif not op.is_view and packet not in NON_KERNEL_OPS and op.namespace != "profiler":
            self.record.kernels.append(packet.__name__)
        return result


class ConversionRecorder(TorchFunctionMode):
    """`tolist` and `numpy` read a CPU tensor without the dispatcher."""

    def __init__(self, record, device):
        super().__init__()
        self.record, self.device = record, torch.device(device)

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy) and args[0].device == self.device:
            self.record.synchronizations.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def record_ops(device="cpu"):
    """Yield a `Record` of the ops on `device`. With "meta", CPU tensors stand for host memory."""
    record = Record()
    with ConversionRecorder(record, device), OpRecorder(record, device):
        yield record


@contextmanager
def detect_cuda_synchronization(mode="error"):
    """Make torch raise an error, or warn, whenever one of its ops synchronizes with a GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
