"""Which calls `fuse` runs as one kernel, and that the others keep their results."""

import linecache

import pytest
import torch
from support.layers import (
    ConvBnAct,
    ConvBnActBase,
    assert_outputs_close,
    count_ops,
    randomize_batch_norm,
)
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import FrozenBatchNorm2d

from focusops import fuse
from focusops.nn import SPDConv

pytestmark = pytest.mark.unsanitized


class Statements(ConvBnActBase):
    def forward(self, x, *, gain=2):
        y = self.conv(x)
        z = self.bn(y)
        z = self.act(z)
        return z * gain


class Residual(ConvBnActBase):
    def forward(self, x):
        y = self.conv(x)
        y = torch.relu(self.act(self.bn(y) + x))
        y = self.conv(y)
        return self.bn(y) + y


class PreActivation(ConvBnActBase):
    def forward(self, x):
        return self.conv(self.act(self.bn(x)))


class OutputUsedTwice(ConvBnActBase):
    def forward(self, x):
        y = self.conv(x)
        z = self.bn(y)
        return z + y


class OutputInClosure(ConvBnActBase):
    def forward(self, x):
        def get_output():
            return y

        y = self.conv(x)
        z = self.bn(y)
        return z + get_output()


class OutputInLocals(ConvBnActBase):
    def forward(self, x):
        y = self.conv(x)
        z = self.bn(y)
        return z + locals()["y"]


class OutputInFinally(ConvBnActBase):
    def forward(self, x):
        outputs = []
        try:
            y = self.conv(x)
            return outputs, self.bn(y)
        finally:
            outputs.append(y)


class CalledTwice(ConvBnActBase):
    def forward(self, x):
        return self.bn(self.conv(self.bn(self.conv(self.conv(x)))))


class ReadsAttributes(ConvBnActBase):
    def forward(self, x):
        gain = self.bn.num_features * self.conv.dilation[0] * self.conv.weight.sum()
        return self.act(self.bn(self.conv(x))) * gain + self.bn.running_var.sum()


class ChecksTypes(ConvBnActBase):
    def forward(self, x):
        if isinstance(x, Tensor) and type(self.conv) is nn.Conv2d:
            return self.conv(x) + self.bn(self.conv(x))
        return self.bn(self.conv(x))


class CallsSuper(ConvBnAct):
    def forward(self, x):
        return super().forward(self.bn(self.conv(x)))


class DecoratedForward(ConvBnActBase):
    @torch.no_grad()
    def forward(self, x):
        return self.run_chain(x)

    def run_chain(self, x):
        return self.act(self.bn(self.conv(x)))


class CollectsActivations(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU())

    def forward(self, x):
        outputs = [self.layers(x), self.layers[:1](x)]
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                outputs.append(x)
        return outputs


class NegatedConv(nn.Conv2d):
    def forward(self, x):
        return -super().forward(x)


def make_chain(conv, norm=None):
    return nn.Sequential(conv, norm or nn.BatchNorm2d(8), nn.Identity(), nn.ReLU(inplace=True))


@pytest.mark.parametrize(
    ("make_model", "batch_norm_count"),
    [
        (ConvBnAct, 0),
        (Statements, 0),
        (Residual, 1),
        (PreActivation, 1),
        (OutputUsedTwice, 1),
        (OutputInClosure, 1),
        (OutputInLocals, 1),
        (OutputInFinally, 1),
        (CalledTwice, 0),
        (ReadsAttributes, 0),
        (ChecksTypes, 0),
        (CallsSuper, 1),
        (DecoratedForward, 0),
        (CollectsActivations, 0),
        (lambda: nn.Sequential(*[ConvBnAct()] * 2), 0),
        (lambda: nn.Conv2d(8, 8, 3, 2), 0),
        (lambda: make_chain(nn.Conv2d(8, 8, 3, groups=8)), 0),
        (lambda: make_chain(nn.Conv2d(8, 8, (1, 3), padding="same", dilation=2)), 0),
        (lambda: make_chain(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")), 1),
        (lambda: make_chain(NegatedConv(8, 8, 1)), 1),
        (lambda: make_chain(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, affine=False)), 0),
        (lambda: make_chain(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, track_running_stats=False)), 1),
        (lambda: make_chain(nn.Conv2d(8, 8, 1), nn.SyncBatchNorm(8)), 0),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.BatchNorm2d(8)), 1),
        (lambda: SPDConv(8, 8, order="pixel_unshuffle", activation=nn.Hardswish()), 0),
    ],
)
def test_fuse_preserves_output_and_fuses_chains(make_model, batch_norm_count):
    model, x = randomize_batch_norm(make_model()), torch.randn(2, 8, 9, 11)
    expected, attribute_names = model(x), [list(vars(module)) for module in model.modules()]
    fused = fuse(model)
    assert_outputs_close(fused(x), expected)
    assert count_ops(fused, x)["native_batch_norm"] == batch_norm_count
    assert repr(fused) == repr(model)
    assert [list(vars(module)) for module in model.modules()] == attribute_names


@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_frozen_batch_norm_is_fused_even_in_training_mode(eps):
    model = randomize_batch_norm(make_chain(nn.Conv2d(8, 8, 3), FrozenBatchNorm2d(8, eps)))
    fused, x = fuse(model), torch.randn(2, 8, 9, 11)
    fused[1].train()
    assert_outputs_close(fused(x), model(x))
    assert count_ops(fused, x) == {"spd_conv2d": 1}
    with torch.autocast("cpu"):
        assert fused(x).dtype == model(x).dtype == torch.float32


@pytest.mark.parametrize("class_name", ["BatchNormAct2d", "FrozenBatchNormAct2d"])
@pytest.mark.parametrize(("activation", "op_count"), [(nn.SiLU, 1), (nn.Tanh, 2)])
def test_timm_batch_norm_is_fused(class_name, activation, op_count):
    norm = getattr(pytest.importorskip("timm.layers"), class_name)(8, act_layer=nn.ReLU)
    norm.act = activation()
    model = randomize_batch_norm(nn.Sequential(nn.Conv2d(8, 8, 3), norm))
    fused, x = fuse(model), torch.randn(2, 8, 9, 11)
    assert_outputs_close(fused(x), model(x))
    assert count_ops(fused, x).total() == op_count


@pytest.mark.parametrize("source_on_disk", [None, "outdated"])
def test_method_without_matching_source_is_not_rewritten(monkeypatch, source_on_disk):
    source = "class Block(Base):\n def forward(self, x): return self.bn(self.conv(x)) * 2\n"
    if source_on_disk:
        lines = source.replace("2", "3").splitlines(keepends=True)
        monkeypatch.setitem(linecache.cache, "block.py", (0, None, lines, "block.py"))
    exec(compile(source, "block.py", "exec"), namespace := {"Base": ConvBnActBase})
    model, x = randomize_batch_norm(namespace["Block"]()), torch.randn(1, 8, 5, 5)
    assert_outputs_close(fuse(model)(x), model(x))


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(1, 7, 5, 5),
        torch.zeros(1, 8, 0, 5),
        torch.zeros(8, 5, 5),
        torch.zeros(5, 5),
        torch.zeros(1, 8, 5, 5, dtype=torch.float64),
        [0.0],
    ],
)
def test_invalid_input_raises_the_original_error(x):
    model = ConvBnAct().eval()
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        model(x)
    with pytest.raises(expected.type) as actual:
        fuse(model)(x)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("shape", [(8, 5, 5), (0, 8, 5, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_conv_accepts_what_torch_accepts(shape, dtype):
    conv, x = nn.Conv2d(8, 4, 3, dtype=dtype), torch.randn(shape, dtype=dtype)
    torch.testing.assert_close(fuse(conv)(input=x), conv(x))


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
def test_fuse_keeps_weight_layout_and_requires_grad(weight_format):
    model = randomize_batch_norm(ConvBnAct()).to(memory_format=weight_format).requires_grad_(False)
    fused = fuse(model)
    assert fused.conv.weight.stride() == model.conv.weight.stride()
    assert not any(parameter.requires_grad for parameter in fused.parameters())
    # NumPy gives a new leading axis a stride of 0.
    from_numpy = torch.from_numpy(torch.randn(5, 6, 8).numpy().transpose(2, 0, 1)[None])
    for x in (from_numpy, from_numpy.contiguous(), torch.randn(2, 5, 6, 8).permute(0, 3, 1, 2)):
        assert_outputs_close(fused(x), model(x))
        assert fused(x).stride() == model(x).stride()


def test_flop_count_is_unchanged():
    model, counts = nn.Sequential(SPDConv(2, 8), ConvBnAct()).eval(), []
    for module in (model, fuse(model)):
        with FlopCounterMode(display=False) as counter:
            module(torch.randn(1, 2, 8, 8))
        counts.append(counter.get_total_flops())
    assert counts == [2 * (2 * 16 * 8 * 8 * 9)] * 2


def test_fuse_rejects_non_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        fuse("model.pt")
