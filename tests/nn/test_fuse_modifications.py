"""A modification has the same effect on a fused model as on the original, whenever it is made."""

import pytest
import torch
from support.layers import ConvBnAct, assert_outputs_close, randomize_batch_norm
from torch import nn
from torch.nn.utils import parametrizations, prune

from focusops import fuse
from focusops.nn import SPDConv

pytestmark = pytest.mark.unsanitized


def run_optimizer_step(model):
    model(torch.randn(2, 8, 6, 6)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def load_new_weights(model):
    model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()})


def update_statistics(model):
    model.train()(torch.randn(2, 8, 6, 6))
    model.eval()


def return_absolute_output(module, inputs, output):
    return output.abs()


MODIFICATIONS = {
    "optimizer_step": run_optimizer_step,
    "load_state_dict": load_new_weights,
    "update_statistics": update_statistics,
    "train": lambda m: m.train(),
    "train_batch_norm": lambda m: m.bn.train(),
    "edit_conv_data": lambda m: m.conv.weight.data[3].mul_(-2),
    "edit_norm_data": lambda m: (m.bn.running_var.data.mul_(3), m.bn.bias.data.neg_()),
    "assign_data": lambda m: setattr(m.bn.weight, "data", torch.randn(16)[::2]),
    "set_eps": lambda m: setattr(m.bn, "eps", 0.5),
    "set_stride": lambda m: setattr(m.conv, "stride", (2, 2)),
    "set_integer_padding": lambda m: setattr(m.conv, "padding", 2),
    "set_dilation": lambda m: setattr(m.conv, "dilation", (2, 1)),
    "set_padding_mode": lambda m: setattr(m.conv, "padding_mode", "circular"),
    "set_bias": lambda m: setattr(m.conv, "bias", nn.Parameter(torch.randn(8))),
    "replace_norm": lambda m: setattr(m, "bn", nn.GroupNorm(2, 8)),
    "replace_conv": lambda m: setattr(m, "conv", nn.Conv2d(m.conv.in_channels, 8, (1, 3))),
    "patch_norm": lambda m: setattr(m.bn, "forward", torch.neg),
    "patch_conv": lambda m: setattr(m.conv, "forward", lambda x: x[:, :8]),
    "patch_conv_forward": lambda m: setattr(m.conv, "_conv_forward", lambda x, *_: x[:, :8]),
    "conv_hook": lambda m: m.conv.register_forward_hook(return_absolute_output),
    "conv_pre_hook": lambda m: m.conv.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    "norm_hook": lambda m: m.bn.register_forward_hook(return_absolute_output),
    "activation_hook": lambda m: [*m.children()][-1].register_forward_hook(return_absolute_output),
    "backward_hook": lambda m: m.bn.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "prune_conv": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
    "prune_norm": lambda m: prune.l1_unstructured(m.bn, "weight", 0.5),
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "spectral_norm": lambda m: nn.utils.spectral_norm(m.conv),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
}


class ReferenceSPDConv(SPDConv):
    def forward(self, x):
        phases = [x[..., dy::2, dx::2] for dx in range(2) for dy in range(2)]
        return self.activation(self.bn(self.conv(torch.cat(phases, 1))))


def compute_output_and_gradients(model):
    x = torch.randn(2, 8, 10, 12, generator=torch.Generator().manual_seed(2), requires_grad=True)
    output = model(x)
    inputs = [x, *(p for name, p in model.named_parameters() if name != "conv.bias")]
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return output, torch.autograd.grad(output, inputs, weights, allow_unused=True)


@pytest.mark.parametrize("name", MODIFICATIONS)
@pytest.mark.parametrize("is_modified_first", [False, True])
@pytest.mark.parametrize(
    ("make_model", "make_reference"),
    [(ConvBnAct, ConvBnAct), (lambda: SPDConv(8, 8), lambda: ReferenceSPDConv(8, 8))],
    ids=["chain", "spd_conv"],
)
def test_modified_model_equals_original(make_model, make_reference, is_modified_first, name):
    def build(make, prepare):
        torch.manual_seed(1)
        model = randomize_batch_norm(make())
        if not is_modified_first:
            model = prepare(model)
            model(torch.ones(1, 8, 6, 6))
        MODIFICATIONS[name](model)
        return prepare(model) if is_modified_first else model

    actual = compute_output_and_gradients(build(make_model, fuse))
    expected = compute_output_and_gradients(build(make_reference, nn.Module.eval))
    assert_outputs_close(actual, expected)


@pytest.mark.parametrize("cls", [ConvBnAct, nn.Conv2d, nn.BatchNorm2d, nn.SiLU])
def test_class_patched_after_fusion_takes_effect(monkeypatch, cls):
    model, x = randomize_batch_norm(ConvBnAct()), torch.randn(1, 8, 5, 5)
    fused = fuse(model)
    monkeypatch.setattr(cls, "forward", lambda self, x: x.flip(1))
    assert_outputs_close(fused(x), model(x))


def test_global_hook_sees_every_layer():
    fused, called_modules = fuse(ConvBnAct()), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: called_modules.append(m)):
        fused(torch.randn(1, 8, 5, 5))
    assert called_modules == [fused.conv, fused.bn, fused.act, fused]


def test_functional_call_uses_the_given_tensors():
    model, other = randomize_batch_norm(ConvBnAct()), randomize_batch_norm(ConvBnAct())
    x = torch.randn(3, 1, 8, 5, 5)
    run = torch.vmap(lambda x: torch.func.functional_call(fused, other.state_dict(), x))
    fused = fuse(model)
    assert_outputs_close(run(x), other(x[:, 0])[:, None])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("conversion", ["model", "conv_only", "autocast"])
@torch.no_grad()
def test_reduced_precision_is_as_accurate_as_the_original(device, dtype, conversion):
    model = randomize_batch_norm(ConvBnAct()).to(device)
    fused, x = fuse(model), torch.randn(2, 8, 9, 11, device=device)
    expected = model.double()(x.double())
    model.float()
    if conversion != "autocast":
        x = x.to(dtype)
        for module in (model, fused):
            (module if conversion == "model" else module.conv).to(dtype)
    with torch.autocast(device, dtype, enabled=conversion == "autocast"):
        actual, original = fused(x), model(x)
    assert actual.dtype == original.dtype == dtype
    assert (actual - expected).norm() <= 1.1 * (original - expected).norm()
