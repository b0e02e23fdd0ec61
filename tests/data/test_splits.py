import json
import shutil

import pytest
from support.commands import run_cli
from support.exports import NAMES, ROW, get_names, make_coco, write_files, write_yolo_splits

from focusops.data.formats import read_dataset
from focusops.data.image_files import find_images
from focusops.data.training_sets import read_training_sets
from focusops.errors import InputError

pytestmark = pytest.mark.unsanitized
TRAIN_NAMES = ["images/train/a.png", "images/train/b.png"]


def read_names(root, train, val=None, **options):
    datasets = read_training_sets(str(root / train), None, val and str(root / val), None, **options)
    return [dataset and get_names(dataset, root) for dataset in datasets]


@pytest.mark.parametrize("train", [".", "images"])
@pytest.mark.parametrize("val", [None, ".", "images/val"])
def test_root_directory_gives_one_split_to_each_role(tmp_path, train, val, capsys):
    write_yolo_splits(tmp_path, splits=("train", "val", "test"))
    assert read_names(tmp_path, train, val) == [TRAIN_NAMES, ["images/val/a.png"]]
    assert "YOLO format, train split, 2 images, 2 objects" in capsys.readouterr().out


def test_absent_split_is_an_error(tmp_path):
    write_yolo_splits(tmp_path, splits=("train", "test"))
    with pytest.raises(InputError, match="has no val split, only test, train"):
        read_dataset(tmp_path, default_split="val")
    with pytest.raises(InputError, match="has no splits, got --split test"):
        read_dataset(tmp_path / "images/train", split="test")


def test_data_yaml_with_missing_val_images_trains_without_them(tmp_path, capsys):
    text = "train: images/train\nval: ../valid/images\n" + NAMES
    write_files(write_yolo_splits(tmp_path, splits=["train"]), files={"data.yaml": text})
    assert read_names(tmp_path, "data.yaml") == [TRAIN_NAMES, None]
    assert "there is no validation set" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["val", "holdout"])
def test_validation_subdirectory_is_not_trained_on(tmp_path, name):
    write_yolo_splits(tmp_path, splits=("day", name))
    expected = [["images/day/a.png", "images/day/b.png"], [f"images/{name}/a.png"]]
    assert read_names(tmp_path, ".", f"images/{name}") == expected


def test_inferred_splits_never_overlap_but_named_ones_may(tmp_path, capsys):
    files = {"train.json": make_coco("a.png", "b.png"), "val.json": make_coco("b.png")}
    write_files(tmp_path, "a.png", "b.png", files=files)
    assert read_names(tmp_path, ".") == [["a.png"], ["b.png"]]
    assert "1 images are excluded" in capsys.readouterr().err
    assert read_names(tmp_path, "train.json", "val.json") == [["a.png", "b.png"], ["b.png"]]
    assert "1 of 1 validation images are also in the training set" in capsys.readouterr().err


def test_image_lists_divide_one_directory(tmp_path):
    write_yolo_splits(tmp_path, "images", "labels", ["all"])
    write_files(tmp_path, files={"train.txt": "images/a.png", "val.txt": "images/b.png"})
    assert read_names(tmp_path, ".") == [["images/a.png"], ["images/b.png"]]
    assert not any("no image" in warning for warning in read_dataset(tmp_path).warnings)


def test_exports_with_different_classes_are_not_merged(tmp_path):
    for name, names in (("first", NAMES), ("second", "names: [buoy, boat]")):
        write_files(write_yolo_splits(tmp_path / name), files={"data.yaml": names})
    with pytest.raises(InputError, match="list different classes"):
        read_dataset(tmp_path)


def test_only_split_is_read_with_a_warning(tmp_path):
    dataset = read_dataset(write_yolo_splits(tmp_path, splits=["train"]), default_split="val")
    assert "has no val split, so its only split, train, is read" in dataset.warnings[-1]


def test_copied_images_are_counted(tmp_path, capsys):
    write_yolo_splits(tmp_path)
    shutil.copy(tmp_path / "images/train/b.png", tmp_path / "images/val/a.png")
    assert read_names(tmp_path, ".")[0] == TRAIN_NAMES
    assert "1 of 1 validation images" in capsys.readouterr().err


def test_version_1_run_keeps_its_images_and_classes(tmp_path):
    files = {"data.yaml": NAMES, "annotations/train/a.txt": "1,1,5,5,1,1,0,0"}
    write_files(write_yolo_splits(tmp_path), "images/train/c.jfif", files=files)
    expected = [[*TRAIN_NAMES, "images/val/a.png"], ["images/val/a.png"]]
    assert read_names(tmp_path, ".", "images/val", is_version_1=True) == expected
    dataset, val_set = read_training_sets(str(tmp_path), None, None, None, is_version_1=True)
    assert (dataset.classes, val_set) == ({"0": 0, "1": 1}, None)


@pytest.mark.parametrize("names", ["[boat, buoy]", "['1', '0']"])
def test_numeric_model_classes_match_by_index(tmp_path, names, capsys):
    write_files(write_yolo_splits(tmp_path), files={"data.yaml": f"names: {names}"})
    dataset = read_dataset(tmp_path).remap_labels({"0": 0, "1": 1})
    assert dataset.samples[0].annotations[0].label == 1
    assert "matched by index" in capsys.readouterr().err


def test_command_outputs_are_not_listed(tmp_path):
    outputs = "runs/detect-2/a.png.jpg", "runs/train/log.png", "drawn/x/a.jpg", "__MACOSX/a.png"
    write_files(tmp_path, "runs/monday/a.png", *outputs, files={"drawn/detections.json": {}})
    assert find_images(tmp_path) == [tmp_path / "runs/monday/a.png"]
    assert find_images(tmp_path / "drawn") == [tmp_path / "drawn/x/a.jpg"]


def test_inspect_reports_counts_and_skipped_files(tmp_path, capsys):
    labels = {f"labels/{name}.txt": ROW for name in ("train/c", "train/lost", "train/x/y", "val/z")}
    images = "images/train/c.jfif", "images/train/d.png", "preview.png"
    write_files(write_yolo_splits(tmp_path), *images, files=labels | {"data.yaml": NAMES})
    run_cli("inspect", tmp_path, "--json")
    output = capsys.readouterr()
    expected = {"format": "yolo", "image_count": 4, "ignored_count": 0}
    assert json.loads(output.out).items() >= expected.items()
    assert list(json.loads(output.out)["classes"].items()) == [("boat", 0), ("buoy", 3)]
    for message in ("2 label files have no image", "lost.txt", "d.png", "preview.png"):
        assert message in output.err
    run_cli("inspect", tmp_path, "--split", "val")
    assert "val split, 1 images" in capsys.readouterr().out
