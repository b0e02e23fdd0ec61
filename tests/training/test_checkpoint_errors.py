import json

import pytest
import safetensors.torch
import torch

from focusops.errors import InputError
from focusops.models.checkpoint import Checkpoint, ModelConfig, read_checkpoint

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def path(tmp_path):
    config = ModelConfig("yolov5n", [], {"car": 1}, 64)
    Checkpoint(config, {"model": {"anchors": torch.ones(3, 3, 2)}}).save(tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


def rewrite_checkpoint(path, model_fields, version=2, anchor_size=1.0):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["focusops"])
    header |= {"version": version, "model": header["model"] | model_fields}
    tensors = {"model/anchors": torch.full((3, 3, 2), anchor_size)}
    safetensors.torch.save_file(tensors, path, {"focusops": json.dumps(header)})


def test_flipped_tensor_bit_is_detected(path):
    contents = bytearray(path.read_bytes())
    contents[-4] ^= 1
    path.write_bytes(contents)
    with pytest.raises(InputError, match=r"a\.safetensors is corrupt: .* checksum"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"architecture": "yolov9"},), "unknown architecture 'yolov9'"),
        (({"architecture": "yolov9"}, 1), "unknown architecture 'yolov9'"),
        (({}, 1, torch.nan), "corrupt: anchors"),
        (({}, 3), "format version 3"),
        (({"depth": 2},), "corrupt: .*depth"),
        (({"classes": 2},), "corrupt: .*classes"),
        (({"pixel_range": [5, 5]},), "corrupt: .*pixel_range"),
        (({"image_size": 0},), "not a valid yolov5n checkpoint: image_size"),
        (({},), "not a valid yolov5n checkpoint: .*Missing key"),
    ],
)
def test_invalid_checkpoint_raises_input_error(path, arguments, message):
    rewrite_checkpoint(path, *arguments)
    with pytest.raises(InputError, match=message):
        read_checkpoint(path).model()
