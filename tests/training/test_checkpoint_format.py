"""A format 1 checkpoint gives the detections and the resumed run that focusops 0.1.0 gave.

The file is rebuilt from a stored header and seeded tensors, without the package's own writer.
"""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support.datasets import write_squares_dataset
from support.weights import make_seeded_state_dict, make_seeded_tensor, project_tensors

import focusops
from focusops.cli import main
from focusops.training.checkpoint import read_checkpoint

pytestmark = pytest.mark.unsanitized
EXPECTED = json.loads(Path(__file__).with_name("checkpoint_format_1.json").read_text())


def write_format_1_checkpoint(directory, architecture, optimizer=None, classes=None):
    header = copy.deepcopy(EXPECTED["header"])
    header["model"]["architecture"] = architecture
    header["model"]["classes"] = classes or header["model"]["classes"]
    model = focusops.models.create(architecture, 2)
    model.anchors *= 0.75
    groups = {"model": make_seeded_state_dict(model)}
    if optimizer is None:
        header["progress"] = None
    else:
        header["progress"]["settings"] |= {"model": architecture, "optimizer": optimizer}
        groups["latest"] = make_seeded_state_dict(model, "latest/")
        groups["optimizer"] = make_optimizer_state(model, optimizer)
    tensors = {f"{group}/{key}": groups[group][key] for group in groups for key in groups[group]}
    path = directory / "last.safetensors"
    safetensors.torch.save_file(tensors, path, {"focusops": json.dumps(header)})
    return path


def make_optimizer_state(model, optimizer):
    value_ranges = {
        "sgd": {"momentum_buffer": (-0.01, 0.01)},
        "adamw": {"exp_avg": (-0.01, 0.01), "exp_avg_sq": (1e-4, 1e-3)},
    }[optimizer]
    state = {}
    for index, parameter in enumerate(sorted(model.parameters(), key=lambda p: p.ndim <= 1)):
        for key, value_range in value_ranges.items():
            name = f"{index}.{key}"
            state[name] = make_seeded_tensor(name, parameter.shape, *value_range)
        if optimizer == "adamw":
            state[f"{index}.step"] = torch.tensor(2.0)
    return state


@torch.no_grad()
def detect_seeded_images(model):
    model.max_detections = 10
    shapes = (3, 50, 100), (3, 64, 40)
    results = model([make_seeded_tensor(f"image/{shape}", shape, 0, 1) for shape in shapes])
    return [{key: tensor.tolist() for key, tensor in result.items()} for result in results]


def resume_for_one_epoch(directory, optimizer):
    path = write_format_1_checkpoint(directory, "yolov5-n5", optimizer)
    before = safetensors.torch.load(path.read_bytes())
    labels = write_squares_dataset(directory)
    main(["train", f"--resume={directory}", f"--train={labels}", "--device=cpu", "--workers=0"])
    after, progress = safetensors.torch.load_file(path), read_checkpoint(path).progress
    assert after.keys() == before.keys()
    updates = {
        group: project_tensors(
            {
                key: after[key] - before[key]
                for key in before
                if key.startswith(group) and key.endswith(("weight", "bias"))
            }
        )
        for group in ("model", "latest")
    }
    return progress, updates


@pytest.mark.parametrize("is_fused", [False, True])
def test_format_1_checkpoint_gives_the_same_detections(tmp_path, is_fused):
    model = read_checkpoint(write_format_1_checkpoint(tmp_path, "focusdet")).model()
    results = detect_seeded_images(focusops.fuse(model) if is_fused else model)
    assert all(result["labels"] for result in results)
    torch.testing.assert_close(results, EXPECTED["detections"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_format_1_checkpoint_resumes_to_the_same_weights(tmp_path, optimizer):
    progress, updates = resume_for_one_epoch(tmp_path, optimizer)
    expected = EXPECTED["resumed"][optimizer]
    stored_progress = EXPECTED["header"]["progress"]
    assert progress.keys() == stored_progress.keys() | {"initial_version"}
    assert progress["settings"].keys() == stored_progress["settings"].keys() | {"weights"}
    assert (progress["steps"], len(progress["history"])) == (4, 2)
    losses = {name: progress["history"][-1][name] for name in expected["losses"]}
    assert losses == pytest.approx(expected["losses"], rel=1e-3)
    for group, projection in expected["updates"].items():
        assert updates[group] == pytest.approx(projection, abs=2e-3 * projection[0])


def test_format_1_run_keeps_16_bit_scaling_numeric_classes_and_background(tmp_path, capsys):
    """16-bit images with crowd regions must give the results of 8-bit images without them."""
    tensors, outputs = [], []
    for bit_depth in (8, 16):
        (directory := tmp_path / str(bit_depth)).mkdir()
        path = write_format_1_checkpoint(directory, "yolov5-n5", "sgd", {"0": 0, "1": 1})
        label_path = write_squares_dataset(directory)
        for image_path in directory.glob("*.png"):
            pixels = np.asarray(Image.open(image_path).convert("L"))
            Image.fromarray(pixels * np.uint16(257) if bit_depth == 16 else pixels).save(image_path)
        main(["detect", str(path), str(directory / "0.png"), f"--out={directory}/detections"])
        outputs.append((directory / "detections/detections.json").read_text())
        if bit_depth == 16:
            labels = json.loads(label_path.read_text())
            region = {"image_id": 0, "category_id": 3, "bbox": [0, 0, 64, 64], "iscrowd": 1}
            labels["annotations"].append(region)
            label_path.write_text(json.dumps(labels))
        main(
            [
                "train",
                f"--resume={directory}",
                f"--train={label_path}",
                "--device=cpu",
                "--workers=0",
            ]
        )
        checkpoint = read_checkpoint(path)
        assert checkpoint.description.pixel_range == (0, 65535)
        assert checkpoint.progress["initial_version"] == 1
        tensors.append(checkpoint.tensors["latest"])
    assert "matched by index" in capsys.readouterr().err
    assert json.loads(outputs[0]) == json.loads(outputs[1]) != []
    torch.testing.assert_close(*tensors)
