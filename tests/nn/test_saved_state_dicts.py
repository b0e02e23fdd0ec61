"""data/state_dicts.pt has the state dicts and outputs of these models in focusops 0.1.0."""

import copy
from pathlib import Path

import pytest
import torch
from support.layers import ConvBnAct, assert_outputs_close, randomize_batch_norm
from torch import nn

from focusops import fuse
from focusops.nn import SPDConv

pytestmark = pytest.mark.unsanitized


class ResidualBlock(nn.Module):
    """Registers each BatchNorm2d beside the other convolution, so that order gives no hint."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn1 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, eps=0.1)
        self.activation = nn.ReLU()

    def forward(self, x):
        first, second = self.conv1(x), self.conv2(x)
        return self.activation(self.bn1(first)) + self.bn2(second) + x


def make_spd_conv():
    return SPDConv(3, 4)


def make_network():
    return nn.Sequential(
        SPDConv(3, 4, order="pixel_unshuffle"),
        SPDConv(4, 4, 1, activation=nn.PReLU(4)),
        ResidualBlock(),
        nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False),
        nn.BatchNorm2d(4, affine=False),
        nn.SiLU(),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 2, 1),
    )


@pytest.fixture
def saved():
    return torch.load(Path(__file__).parent / "data/state_dicts.pt")


@pytest.mark.parametrize("make_model", [make_spd_conv, make_network])
@pytest.mark.parametrize(
    ("kind", "prepare"), [("original", nn.Module.eval), ("original", fuse), ("fused", fuse)]
)
@pytest.mark.parametrize("assign", [False, True])
def test_saved_state_dict_gives_saved_output(saved, make_model, kind, prepare, assign):
    model, record = prepare(make_model()), saved[make_model.__name__]
    keys = list(record[kind])
    model.load_state_dict(record[kind], assign=assign)
    assert_outputs_close(model(saved["input"]), record["output"])
    assert list(model.state_dict()) == list(record["original"])
    assert list(record[kind]) == keys


def test_folded_state_dict_loads_into_nested_model_without_metadata(saved):
    model, record = copy.deepcopy(nn.Sequential(fuse(make_network()))), saved["make_network"]
    model.load_state_dict({f"0.{key}": tensor for key, tensor in record["fused"].items()})
    assert_outputs_close(model(saved["input"]), record["output"])


@pytest.mark.parametrize("removed_prefixes", [("bn.running_var",), ("bn.",), ("bn.", "conv.w")])
def test_partial_state_dict_is_not_taken_as_folded(removed_prefixes):
    model, x = fuse(randomize_batch_norm(ConvBnAct())), torch.randn(1, 8, 5, 5)
    expected, state_dict = model(x), model.state_dict()
    for key in [key for key in state_dict if key.startswith(removed_prefixes)]:
        del state_dict[key]
    with pytest.raises(RuntimeError, match=r"Missing key.*bn\.running_var"):
        model.load_state_dict(state_dict)
    assert torch.equal(model(x), expected)
