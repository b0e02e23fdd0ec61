"""Copying, pickling, compiling and exporting a fused model."""

import copy
import io
import pickle

import pytest
import torch
from support.layers import ConvBnAct, assert_outputs_close, count_ops, randomize_batch_norm
from support.onnx import export_to_onnx
from torch import nn

from focusops import cuda_convolution, fuse
from focusops._torch_compat import REPLICATE_METHOD_NAME
from focusops.nn import SPDConv
from focusops.nn.method_overrides import is_intercepted

pytestmark = pytest.mark.unsanitized
DYNAMIC_SIZE = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]


class ScaledBlock(ConvBnAct):
    gain = 1

    def forward(self, x):
        return self.act(self.bn(self.conv(x))) * self.gain


def make_model():
    depthwise = nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU()
    return randomize_batch_norm(nn.Sequential(ConvBnAct(), *depthwise, nn.Conv2d(8, 4, 1)))


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "make_copy",
    [
        copy.copy,
        copy.deepcopy,
        fuse,
        save_and_load,
        lambda module: pickle.loads(pickle.dumps(module, protocol=0)),
        lambda module: getattr(module, REPLICATE_METHOD_NAME)(),
    ],
)
def test_copy_is_fused_and_reads_its_own_attributes(make_copy):
    model, x = randomize_batch_norm(ScaledBlock()), torch.randn(1, 8, 5, 5)
    fused = fuse(model)
    duplicate = make_copy(fused)
    duplicate.gain = 3
    assert_outputs_close([duplicate(x), fused(x)], [3 * model(x), model(x)])
    assert count_ops(duplicate, x) == {"spd_conv2d": 1, "mul": 1}


def test_user_forward_survives_fusion_and_copying():
    model, x = ConvBnAct(), torch.randn(1, 8, 5, 5)
    assert not any(map(is_intercepted, fuse(model).modules()))
    model.forward = torch.neg
    duplicate = copy.deepcopy(fuse(model))
    assert is_intercepted(duplicate)
    assert torch.equal(duplicate(x), -x)


def test_compiled_model_follows_weight_edits():
    model, graphs = make_model(), []
    fused, x = fuse(model), torch.randn(2, 8, 9, 7)

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fused, backend=record_graph, fullgraph=True, dynamic=True)
    assert_outputs_close(compiled(x), model(x))
    for module in (model, fused):
        module[0].bn.running_mean.data.neg_()
    assert_outputs_close(compiled(x[..., 1:].clone()), model(x[..., 1:]))
    (graph,) = graphs
    assert graph.code.count("focusops.spd_conv2d") == 2


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_equals_original(strict):
    model = make_model()
    example = (torch.randn(2, 8, 9, 7),)
    program = torch.export.export(fuse(model), example, dynamic_shapes=DYNAMIC_SIZE, strict=strict)
    assert program.graph_module.code.count("focusops.spd_conv2d") == 2
    torch.export.save(program, file := io.BytesIO())
    x = torch.randn(2, 8, 12, 13)
    assert_outputs_close(torch.export.load(file).module()(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("namespace", "name"),
    [(torch.fx, "symbolic_trace"), (torch.jit, "script"), (torch.jit, "trace")],
)
def test_graph_capture_equals_original(namespace, name):
    if not hasattr(namespace, name):
        pytest.skip(f"this torch has no {namespace.__name__}.{name}")
    model, x = make_model(), torch.randn(2, 8, 9, 7)
    fused = fuse(model)
    converted = getattr(namespace, name)(fused, *[x] * (name == "trace"))
    assert_outputs_close([converted(x), fuse(converted)(x)], [model(x)] * 2)
    assert count_ops(fused, x)["spd_conv2d"] == 2


def test_onnx_graph_has_no_batch_norm():
    model = randomize_batch_norm(nn.Sequential(SPDConv(2, 8), ConvBnAct()))
    x = torch.randn(1, 2, 8, 8)
    operators, run = export_to_onnx(fuse(model), x)
    assert operators == ["Conv", "Sigmoid", "Mul"] * 2
    assert_outputs_close(run(x)[0], model(x).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["kernel", "cudnn"])
@torch.no_grad()
def test_cuda_graph_replay_follows_weight_edits(choice):
    model = make_model().to("cuda", torch.float16, memory_format=torch.channels_last)
    fused, graph = fuse(model), torch.cuda.CUDAGraph()
    x = torch.randn(2, 9, 7, 8, device="cuda", dtype=torch.float16).permute(0, 3, 1, 2)
    with cuda_convolution(choice):
        fused(x)
        with torch.cuda.graph(graph):
            output = fused(x)
    for module in (model, fused):
        module[0].bn.running_mean.data.neg_()
    graph.replay()
    torch.testing.assert_close(output, model(x), rtol=1e-2, atol=1e-2)
