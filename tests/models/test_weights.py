import copy

import pytest
import torch
from support.weights import make_seeded_state_dict, make_seeded_tensor
from support.yolov5_files import write_yolov5_file

from focusops.errors import InputError
from focusops.models import create, load_weights
from focusops.models.checkpoint import Checkpoint, ModelConfig

pytestmark = pytest.mark.unsanitized
IMAGES = make_seeded_tensor("images", (1, 3, 64, 96), 0, 1)


@pytest.fixture(scope="module")
def yolov5n(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "yolov5n.pt"
    return path, write_yolov5_file(path)


@pytest.fixture(scope="module")
def yolov5s(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "yolov5s.pt"
    return path, write_yolov5_file(path, stem_channels=32)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("contents", ["checkpoint", "state_dict"])
def test_yolov5_file_gives_the_same_logits_and_anchors(yolov5n, tmp_path, capsys, contents):
    (path, source), model = yolov5n, create("yolov5n", 3).eval()
    if contents == "state_dict":
        torch.save(source.state_dict(), path := tmp_path / "state.pt")
    load_weights(model, str(path))
    actual = [x.flatten(3).permute(0, 3, 1, 2) for x in model.head(model.network(IMAGES))]
    assert_close(actual, source(IMAGES)[1])
    assert model.anchors[:, 0].tolist() == [[2, 4], [28, 32], [104, 112]]
    output = capsys.readouterr().out
    assert "49 of 49" in output
    assert "3 of 3 classes" in output


@pytest.mark.parametrize(
    ("name", "get_backbone", "module_index", "head_strides"),
    [
        ("sf-yolov5", lambda network: [network.c3, network.t4[0]], 6, [8, 16]),
        ("focusdet", lambda x: [x.c2, x.c3, x.c4, x.t5[0]], 8, [8, 16, 32]),
    ],
)
def test_yolov5s_backbone_keeps_its_function(
    yolov5s, name, get_backbone, module_index, head_strides
):
    (path, source), model = yolov5s, create(name, 10).eval()
    report = load_weights(model, path)
    backbone = torch.nn.Sequential(*get_backbone(model.network))
    assert_close(backbone(IMAGES), source(IMAGES)[0][module_index])
    assert report.skipped_layers
    assert (report.head_strides, report.loaded_labels) == (head_strides, [])


def test_checkpoint_with_other_classes_is_matched_by_name(tmp_path):
    config = ModelConfig("yolov5-n5", [], {"car": 1, "bus": 2}, 64)
    source = make_seeded_state_dict(config.build_model())
    Checkpoint(config, {"model": source}).save(tmp_path / "a.safetensors")
    model = create("yolov5-n5", 3)
    expected = model.head[0].bias.detach().clone().view(3, 8)
    expected[:, [0, 1, 2, 3, 4, 5, 7]] = source["head.0.bias"].view(3, 7)[:, [0, 1, 2, 3, 4, 6, 5]]
    report = load_weights(model, tmp_path / "a.safetensors", class_names=["bus", "van", "car"])
    assert (report.skipped_layers, report.loaded_labels) == ([], [0, 2])
    assert torch.equal(model.head[0].bias.view(3, 8), expected)
    for key, tensor in model.network.state_dict().items():
        assert torch.equal(tensor, source[f"network.{key}"])


def test_file_that_fits_nothing_is_an_error_and_changes_nothing(yolov5n):
    model = create("sf-yolov5", 3)
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=r"no layer of .* fits the model; the file is a yolov5n"):
        load_weights(model, yolov5n[0])
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_pickle_code_is_not_run(yolov5n, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save({"model": yolov5n[1].state_dict(), "extra": FileCreator()}, tmp_path / "a.pt")
    assert not load_weights(create("yolov5n", 3), tmp_path / "a.pt").skipped_layers
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda _path, _data: None, "No such file"),
        (lambda path, _: path.write_text("<html>"), "cannot be read"),
        (lambda path, data: path.write_bytes(data[:100_000]), "cannot be read"),
        (lambda path, x: path.write_bytes(x[: 2**21] + b"abcd" + x[2**21 + 4 :]), "Bad CRC"),
        (lambda path, _: torch.save({"fc.weight": torch.ones(2)}, path), "neither a YOLOv5"),
        (lambda path, _: torch.save([1, 2], path), "neither a YOLOv5"),
        (lambda path, _: torch.save({"a.b": torch.tensor(torch.nan)}, path), "not finite"),
    ],
)
def test_invalid_file_raises_input_error(yolov5n, tmp_path, write_file, message):
    write_file(tmp_path / "a.pt", yolov5n[0].read_bytes())
    with pytest.raises(InputError, match=rf"a\.pt .*{message}"):
        load_weights(create("yolov5n", 3), tmp_path / "a.pt")
