import copy

import pytest
import torch
from support.layers import assert_outputs_close, count_ops, randomize_batch_norm
from support.onnx import export_to_onnx
from torch import nn
from torch.nn.utils import parametrizations, prune

from focusops import fuse, reference
from focusops.nn import FusedConv, SPDConv

pytestmark = pytest.mark.unsanitized
DYNAMIC_SIZE = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]


class Focus(nn.Module):
    def __init__(self, order, gain=1):
        super().__init__()
        self.order, self.gain = order, gain
        self.body = nn.Sequential(
            nn.Conv2d(12, 8, 3, padding=1), nn.BatchNorm2d(8, 0.01, 0.2), nn.LeakyReLU(0.3)
        )

    def forward(self, x):
        return self.body(reference.space_to_depth(x, order=self.order)) * self.gain


def test_eval_mode_runs_one_kernel():
    assert count_ops(SPDConv(3, 8).eval(), torch.randn(1, 3, 8, 8)) == {"spd_conv2d": 1}


@pytest.mark.parametrize("order", ["spd", "pixel_unshuffle"])
def test_from_module_copies_settings(order):
    block, x = randomize_batch_norm(Focus(order)), torch.randn(2, 3, 8, 8)
    layer = SPDConv.from_module(block)
    assert (layer.order, layer.bn.eps, layer.bn.momentum) == (order, 0.01, 0.2)
    assert not any(module.training for module in layer.modules())
    assert_outputs_close(layer(x), block(x))
    assert_outputs_close(layer.train()(x), block.train()(x))


@pytest.mark.parametrize(
    "modify",
    [
        lambda conv, norm: nn.init.zeros_(norm.weight),
        lambda conv, norm: nn.init.constant_(norm.running_var, 1e30),
        lambda conv, norm: nn.init.constant_(norm.bias, -1e12),
        lambda conv, norm: nn.init.zeros_(conv.weight),
        lambda conv, norm: nn.init.ones_(conv.weight),
        lambda conv, norm: prune.l1_unstructured(conv, "weight", 1.0),
        lambda conv, norm: prune.l1_unstructured(norm, "weight", 1.0),
        lambda conv, norm: parametrizations.weight_norm(conv),
    ],
)
def test_from_module_does_not_depend_on_weight_values(modify):
    block, scaled_block = Focus("pixel_unshuffle").eval(), Focus("pixel_unshuffle", gain=2)
    for module in (block, scaled_block):
        modify(*module.body[:2])
    layer, x = SPDConv.from_module(block), torch.randn(2, 3, 8, 8)
    assert layer.order == "pixel_unshuffle"
    assert_outputs_close(layer(x), block(x))
    with pytest.raises(ValueError, match="its output differs"):
        SPDConv.from_module(scaled_block)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.ReLU(), r"must contain one square Conv2d .* got \[\]"),
        (nn.Conv2d(12, 8, 3, stride=2), "must contain one square Conv2d"),
        (nn.Conv2d(3, 8, 3), "multiple of 4 input channels at scale 2, got 3"),
        (nn.Conv2d(12, 8, 3), r"must accept an input of shape \[2, 3, 18, 18\]"),
    ],
)
def test_from_module_rejects_other_layers(layer, message):
    with pytest.raises(ValueError, match=message):
        SPDConv.from_module(layer)


@pytest.mark.parametrize("is_training", [False, True])
def test_compile_and_export_match_eager(is_training):
    layer = randomize_batch_norm(SPDConv(3, 8)).train(is_training)
    torch.compiler.reset()
    backend = "aot_eager" if is_training else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    exported = torch.export.export(layer, (torch.randn(2, 3, 10, 12),), dynamic_shapes=DYNAMIC_SIZE)
    for x in (torch.randn(2, 3, 10, 12), torch.randn(2, 3, 15, 9)):
        assert_outputs_close(exported.module()(x), layer(x))
        grads = (torch.autograd.grad(f(x).sum(), [*layer.parameters()]) for f in (compiled, layer))
        assert_outputs_close(*grads)


@pytest.mark.parametrize("prepare", [copy.deepcopy, fuse])
def test_onnx_graph_has_one_conv_and_its_activation(prepare):
    layer = prepare(randomize_batch_norm(SPDConv(64, 128, order="pixel_unshuffle")))
    operators, run = export_to_onnx(layer, torch.randn(1, 64, 8, 8), dynamic_shapes=DYNAMIC_SIZE)
    assert operators == ["Conv", "Sigmoid", "Mul"]
    for x in (torch.randn(1, 64, 8, 8), torch.randn(1, 64, 5, 11)):
        assert_outputs_close(run(x)[0], layer(x).detach())


def test_fused_conv_keeps_weight_layout_and_requires_grad():
    conv = nn.Conv2d(8, 4, 3).to(memory_format=torch.channels_last).requires_grad_(False)
    layer = FusedConv(conv.weight, conv.bias, scale=2, padding=1, activation="silu")
    assert (layer.weight.stride(), layer.weight.requires_grad) == (conv.weight.stride(), False)
    x = torch.randn(1, 2, 9, 8)
    expected = reference.spd_conv2d(x, conv.weight, conv.bias, activation="silu")
    assert_outputs_close(layer(x), expected)
