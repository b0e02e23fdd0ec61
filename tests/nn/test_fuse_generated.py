"""Generated modules that inspect their children give the same results after `fuse`."""

import linecache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.layers import assert_outputs_close, randomize_batch_norm
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from focusops import fuse

pytestmark = pytest.mark.unsanitized

variables = st.sampled_from("xyz")
convs = st.sampled_from(["conv", "depthwise"])
epilogues = st.lists(st.sampled_from(["bn", "frozen", "identity", "relu", "silu"]), max_size=3)
child_names = st.sampled_from(["conv", "bn", "relu", "body"])


class GeneratedBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv2d(4, 4, 3, 1, 1), nn.Conv2d(4, 4, 3, 1, 1, groups=4)
        self.bn, self.frozen, self.identity = nn.BatchNorm2d(4), FrozenBatchNorm2d(4), nn.Identity()
        self.relu, self.silu = nn.ReLU(inplace=True), nn.SiLU()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), self.relu)
        self.flag = False


@st.composite
def chains(draw):
    """Draw a call chain, with an assignment after any of its calls."""
    expression, lines = draw(variables), []
    for name in [draw(convs), *draw(epilogues)]:
        expression = f"self.{name}({expression})"
        if draw(st.booleans()):
            lines.append(f"{(variable := draw(variables))} = {expression}")
            expression = variable
    target = draw(st.sampled_from(["x = ", "y = ", "z = y = ", "z += ", "return "]))
    template = draw(st.sampled_from(["{}", "{} + y", "z + {}", "torch.tanh({} * x)"]))
    return [*lines, target + template.format(expression)]


@st.composite
def inspections(draw):
    template = draw(
        st.sampled_from(
            [
                "outputs.append({v})",
                "{v} = self.{child}({v})",
                "{v} = self.body({v}) * self.bn.num_features / self.conv.out_channels",
                "{v} = {v} * self.conv.weight.mean() + self.body[1].running_var.sum()",
                "{v} = {v} + len(self.{child}.state_dict()) + len(type(self.{child}).__name__)",
                "{v} = self.body[:2]({v}) + self.body[0]({v})",
                "outputs.append((lambda: {v} + 1)())",
                "for layer in self.body:\n {v} = layer({v})\n"
                " if isinstance(layer, nn.ReLU | nn.Conv2d): outputs.append({v})",
            ]
        )
    )
    return template.format(v=draw(variables), child=draw(child_names)).split("\n")


@st.composite
def compound_statements(draw):
    header, footer = draw(
        st.sampled_from(
            [
                ("if self.flag:", []),
                ("if extra is None:", []),
                ("if isinstance(x, torch.Tensor):", []),
                ("if type(self.bn) is nn.BatchNorm2d:", []),
                ("for _ in range(2):", []),
                ("with torch.no_grad():", []),
                ("try:", ["finally:", " outputs.append(y)"]),
            ]
        )
    )
    return [header, *(f" {line}" for line in draw(chains() | inspections())), *footer]


@st.composite
def methods(draw, name):
    statements = draw(st.lists(chains() | inspections() | compound_statements(), max_size=5))
    results = ", ".join(draw(st.sets(variables).map(sorted)))
    body = [line for statement in statements for line in statement]
    body = ["outputs, y, z = [], -x, x * 2", *body, f"return outputs, [{results}]"]
    return "\n  ".join([f" def {name}(self, x, extra=None):", *body]) + "\n"


@given(methods("forward"), methods("other_method"))
def test_generated_module_equals_original(monkeypatch, forward, other_method):
    source = f"class Generated(GeneratedBase):\n{forward}{other_method}"
    entry = 0, None, source.splitlines(keepends=True), "generated.py"
    monkeypatch.setitem(linecache.cache, "generated.py", entry)
    exec(compile(source, "generated.py", "exec"), namespace := globals().copy())
    torch.manual_seed(0)
    model, x = randomize_batch_norm(namespace["Generated"]()), torch.randn(2, 4, 6, 5)
    fused = fuse(model)
    with torch.no_grad():
        for flag, extra in ((False, None), (True, 1)):
            model.flag = fused.flag = flag
            assert_outputs_close(fused(x.clone(), extra), model(x.clone(), extra))
            assert_outputs_close(fused.other_method(x.clone()), model.other_method(x.clone()))
