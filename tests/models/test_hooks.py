"""No layer overwrites a tensor that a hook, a wrapper or a caller holds."""

import pytest
import torch
from support.op_recorder import record_ops
from torch import nn

import focusops
from focusops.models import create
from focusops.models.blocks import C3, Bottleneck

pytestmark = pytest.mark.unsanitized


class TensorRecorder:
    def __init__(self):
        self.tensors, self.snapshots = [], []

    def record(self, *values):
        """Serves as a forward hook or pre-hook, whose inputs arrive as a tuple."""
        for value in values:
            if isinstance(value, tuple | list):
                self.record(*value)
            elif isinstance(value, torch.Tensor):
                self.tensors.append(value)
                self.snapshots.append(value.clone())

    def assert_unchanged(self):
        assert self.tensors
        torch.testing.assert_close(self.tensors, self.snapshots, rtol=0, atol=0)


class RecordingWrapper(nn.Module):
    def __init__(self, module, recorder):
        super().__init__()
        self.module, self.recorder = module, recorder

    def forward(self, x):
        output = self.module(x)
        self.recorder.record(x, output)
        return output


def add_forward_hook(block, name, recorder):
    block.get_submodule(name).register_forward_hook(recorder.record)


def add_forward_pre_hook(block, name, recorder):
    block.get_submodule(name).register_forward_pre_hook(recorder.record)


def wrap_module(block, name, recorder):
    block.set_submodule(name, RecordingWrapper(block.get_submodule(name), recorder))


def patch_forward(block, name, recorder):
    module = block.get_submodule(name)
    module.forward = RecordingWrapper(module.forward, recorder).forward


def make_block(residual, is_fused):
    block = C3(8, 16, depth=2, residual=residual, downsample=residual).eval()
    return focusops.fuse(block) if is_fused else block


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "observe", [add_forward_hook, add_forward_pre_hook, wrap_module, patch_forward]
)
def test_c3_preserves_tensors_of_any_observed_submodule(observe, residual, is_fused):
    x = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    names = [name for name, _ in make_block(residual, False).named_modules() if name]
    if observe is wrap_module and residual:
        names.remove("split.conv")  # SPDConv requires a Conv2d.
    for name in names:
        block, recorder = make_block(residual, is_fused), TensorRecorder()
        expected = block(x)
        observe(block, name, recorder)
        torch.testing.assert_close(block(x), expected)
        recorder.assert_unchanged()


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("is_fused", [False, True])
def test_detector_preserves_tensors_of_global_hook(grad_mode, is_fused):
    model, recorder = create("focusdet", 2).eval(), TensorRecorder()
    model = focusops.fuse(model) if is_fused else model
    with nn.modules.module.register_module_forward_hook(recorder.record), grad_mode():
        model(torch.rand(1, 3, 32, 32))
    recorder.assert_unchanged()


@torch.no_grad()
def test_bottleneck_preserves_its_input():
    x, recorder = torch.randn(1, 8, 4, 4), TensorRecorder()
    recorder.record(x)
    Bottleneck(8, residual=True).eval()(x)
    recorder.assert_unchanged()


@torch.no_grad()
@pytest.mark.parametrize("residual", [False, True])
def test_unobserved_c3_does_not_concatenate(residual):
    block = make_block(residual, is_fused=True)
    with record_ops() as record:
        block(torch.randn(1, 8, 6, 6))
    assert "cat" not in record.kernels
    assert ("add_" if residual else "copy_") in record.kernels
