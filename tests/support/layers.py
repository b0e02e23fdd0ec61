"""Models and assertions for the tests of focusops.nn."""

from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten


class ConvBnActBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()


class ConvBnAct(ConvBnActBase):
    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


@torch.no_grad()
def randomize_batch_norm(model):
    """Return `model` in eval mode, with no BatchNorm that is close to the identity."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                if tensor is not None:
                    tensor.uniform_(0.5, 1.5)
    return model.eval()


def assert_outputs_close(actual, expected):
    """Compare two nests of tensors, relative to the largest value of each tensor."""
    (actual_leaves, actual_spec), (expected_leaves, spec) = map(tree_flatten, (actual, expected))
    assert actual_spec == spec
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        if isinstance(expected_leaf, torch.Tensor) and expected_leaf.numel():
            tolerance = 1e-5 * expected_leaf.abs().max().item()
            torch.testing.assert_close(actual_leaf, expected_leaf, rtol=1e-4, atol=tolerance)


class _OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def count_ops(function, *arguments):
    """Return how often a call runs each op, by name."""
    with _OpCounter() as counter:
        function(*arguments)
    return counter.counts
