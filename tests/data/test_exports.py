import shutil

import pytest
from support.exports import (
    NAMES,
    ROW,
    get_names,
    get_objects,
    make_coco,
    write_files,
    write_yolo_splits,
)

from focusops.data.formats import read_dataset
from focusops.errors import InputError

pytestmark = pytest.mark.unsanitized
BUOY = "buoy", (80, 40, 120, 60)


def assert_splits(path, val_directory, image_directory=None):
    train_set = read_dataset(path, image_directory)
    val_set = read_dataset(path, image_directory, "val")
    assert list(train_set.classes) == list(val_set.classes) == ["boat", "buoy"]
    assert (get_objects(train_set), get_objects(val_set)) == ([BUOY] * 2, [BUOY])
    assert val_set.samples[0].image_path.parent == val_directory


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: images/val\ntest:  # none\nnames:\n  1: buoy\n  0: boat",
        "path: ../datasets/sea\ntrain: images/train\nval: images/val\nnc: 2\n" + NAMES,
        "path: /home/test/sea\ntrain: [images/train]\nvalidation: ./images/val/\n" + NAMES,
        "train: C:\\Users\\x\\Images\\Train\r\nval: C:\\Users\\x\\Images\\Val\r\n" + NAMES,
        "\ufeffpath: .\ntrain: train.txt\nval: val.txt\nnames:\n\t- boat\n\t- buoy",
        "train: images/train\nval: images/val\ndownload: |\n  raise SystemExit\n" + NAMES,
        "train: /gone/a\nval: /gone/b\n" + NAMES,
        NAMES,
    ],
)
def test_data_yaml_forms(tmp_path, text):
    lists = {
        "train.txt": "./images/train/a.png\r\nD:\\old\\images\\train\\b.png\r\n",
        "val.txt": "/old/sea/images/val/a.png",
    }
    write_files(write_yolo_splits(tmp_path), files=lists | {"data.yaml": text})
    assert_splits(tmp_path, tmp_path / "images/val")
    if "images" in text.lower() or ".txt" in text:
        assert_splits(tmp_path / "data.yaml", tmp_path / "images/val")
    for name in ("images/val", "labels/val", "val.txt"):
        assert get_objects(read_dataset(tmp_path / name)) == [BUOY]


def test_data_yaml_outside_its_dataset(tmp_path):
    write_yolo_splits(tmp_path / "datasets/sea")
    text = "path: ../datasets/sea\ntrain: images/train\nval: images/val\n" + NAMES
    write_files(tmp_path, files={"yolov5/data/sea.yaml": text, "x/y/z/sea.yaml": text})
    assert_splits(tmp_path / "yolov5/data/sea.yaml", tmp_path / "datasets/sea/images/val")
    root = tmp_path / "datasets/sea"
    assert_splits(tmp_path / "x/y/z/sea.yaml", root / "images/val", root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/train\nnc: 3\n" + NAMES, "nc is 3, but names has 2"),
        ("train: images/train\nnames: {1: a, 2: b}", "the keys of names must be 0 to 1"),
        ("train: images/train\nnames: {0: a, 0: b}", "data.yaml:2: .*'0' occurs twice"),
        ("train: images/train\nnames: [a, a]", "duplicate class names"),
        ("train: images/train\nnames: [a]", r"a.txt:1: the class \(from .*data.yaml\)"),
        ('train: "C:\\Users\\x"', "data.yaml:1: .*single quotes"),
        ("train: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("train: /old/train2/images\n" + NAMES, "train is '/old/train2/images'"),
        ("train:images", "a colon and a space"),
    ],
)
def test_invalid_data_yaml_names_the_cause(tmp_path, text, message):
    write_files(write_yolo_splits(tmp_path), files={"data.yaml": text})
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "data.yaml")


def test_class_names_stay_strings(tmp_path):
    text = "train: images/train\nnames: [no, 010, null, Straße]"
    write_files(write_yolo_splits(tmp_path), files={"data.yaml": text})
    assert list(read_dataset(tmp_path).classes) == ["no", "010", "null", "Straße"]


def test_roboflow_yolo_exports_match_classes_by_name(tmp_path):
    write_yolo_splits(tmp_path, "{}/images", "{}/labels", ["train"])  # Another export's files.
    for name, names in (("first", NAMES), ("second", "names: [buoy, boat]")):
        write_yolo_splits(tmp_path / name, "{}/images", "{}/labels", ["train", "valid"])
        text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + names
        write_files(tmp_path / name, files={"data.yaml": text, "README.roboflow.txt": "Exported"})
    assert_splits(tmp_path / "first", tmp_path / "first/valid/images")
    first = read_dataset(tmp_path / "first")
    assert get_names(first, tmp_path)[0] == "first/train/images/a.png"
    assert first.warnings == []
    second = read_dataset(tmp_path / "second/valid").remap_labels(first.classes)
    assert second.samples[0].annotations[0].label == 0
    assert second.category_ids == {"buoy": 0, "boat": 1}


def test_roboflow_darknet_export(tmp_path):
    write_yolo_splits(tmp_path, "{}", "{}", ["train", "valid"])
    write_files(tmp_path, files={f"{x}/_darknet.labels": "boat\nbuoy" for x in ("train", "valid")})
    assert_splits(tmp_path, tmp_path / "valid")


def test_roboflow_coco_export_omits_parent_category(tmp_path):
    for split, names in (("train", ["a.png", "b.png"]), ("valid", ["a.png"])):
        document = make_coco(*names)
        document["categories"] = [
            {"id": 0, "name": "sea", "supercategory": "none"},
            *(category | {"supercategory": "sea"} for category in document["categories"]),
        ]
        write_files(tmp_path / split, *names, files={"_annotations.coco.json": document})
    assert_splits(tmp_path, tmp_path / "valid")
    assert "'sea'" in read_dataset(tmp_path / "valid").warnings[0]


CVAT_EXPORTS = {
    "obj_{}_data": {
        "obj.data": "classes = 2\nTrain = data/Train.txt\nValidation = data/Validation.txt\n"
        "names = data/obj.names\nbackup = backup/\n",
        "obj.names": "boat\nbuoy\n",
    },
    "images/{}": {"data.yaml": "Train: Train.txt\nValidation: Validation.txt\npath: .\n" + NAMES},
}


@pytest.mark.parametrize("images", CVAT_EXPORTS)
def test_cvat_yolo_exports_with_and_without_images(tmp_path, images):
    root, splits = tmp_path / "export", {"Train": "ab", "Validation": "a"}
    write_yolo_splits(root, images, images.replace("images", "labels"), splits)
    lists = {
        f"{split}.txt": "".join(f"data/{images.format(split)}/{stem}.png\n" for stem in stems)
        for split, stems in splits.items()
    }
    write_files(root, files=CVAT_EXPORTS[images] | lists)
    assert_splits(root, root / images.format("Validation"))
    (tmp_path / "photos").mkdir()
    for path in list(root.rglob("*.png")):
        path.replace(tmp_path / "photos" / path.name)
    shutil.rmtree(root / "images", ignore_errors=True)
    with pytest.raises(InputError, match="--images"):
        read_dataset(root)
    assert get_objects(read_dataset(root, tmp_path / "photos")) == [BUOY] * 2


@pytest.mark.parametrize("images", ["images/{}", "{}"])
@pytest.mark.parametrize("splits", [("Train", "Validation"), ("train2017", "val2017")])
def test_cvat_and_official_coco_layouts(tmp_path, images, splits):
    for split, names in zip(splits, (["a.png", "b.png"], ["a.png"]), strict=True):
        write_files(tmp_path / images.format(split), *names)
        for task in ("instances", "captions"):
            write_files(tmp_path, files={f"annotations/{task}_{split}.json": make_coco(*names)})
    assert_splits(tmp_path, tmp_path / images.format(splits[1]))


@pytest.mark.parametrize(
    "file_name",
    [
        "images/0a1b2c3d-a b.png",
        "../../label-studio/media/upload/1/0a1b2c3d-a b.png",
        "C:\\Users\\x\\0A1B2C3D-a b.PNG",
        "/data/local-files/?d=photos%5Ca%20b.png",
    ],
)
def test_label_studio_coco_export(tmp_path, file_name):
    write_files(tmp_path, "photos/a b.png", files={"export/result.json": make_coco(file_name)})
    assert get_objects(read_dataset(tmp_path / "export", tmp_path / "photos")) == [BUOY]


def test_label_studio_yolo_export(tmp_path):
    notes = {"categories": [{"id": 0, "name": "boat"}, {"id": 2, "name": "buoy"}]}
    files = {"classes.txt": "boat\nbuoy\n", "labels/0a1b2c3d-a%20b.txt": ROW}
    root = write_files(tmp_path / "export", files=files)
    write_files(tmp_path, "photos/a b.png")
    assert get_objects(read_dataset(root, tmp_path / "photos")) == [BUOY]
    files = {"notes.json": notes, "labels/0a1b2c3d-a%20b.txt": "2" + ROW[1:]}
    write_files(root, "images/0a1b2c3d-a%20b.png", files=files)
    assert get_objects(read_dataset(root)) == [BUOY]


def test_visdrone_annotations_outrank_converted_labels(tmp_path):
    files = {"annotations/a.txt": "1,1,9,9,0,0,0,0\n80,40,40,20,1,4,0,0", "labels/a.txt": ROW}
    for split in ("train", "val", "test-dev"):
        write_files(tmp_path / f"VisDrone2019-DET-{split}", "images/a.jpg", files=files)
    dataset = read_dataset(tmp_path, split="test-dev")
    assert (dataset.format, get_objects(dataset)) == ("visdrone", [("car", BUOY[1])])
    assert dataset.samples[0].annotations[0].is_ignored
    assert read_dataset(tmp_path / "VisDrone2019-DET-val/labels").format == "yolo"
    write_files(tmp_path, files={"data.yaml": "train: VisDrone2019-DET-train/images\n" + NAMES})
    assert get_objects(read_dataset(tmp_path / "data.yaml")) == [BUOY]


def test_wider_face_official_layout(tmp_path):
    for split in ("train", "val"):
        text = "0--x/a.jpg\n1\n80 40 40 20 0 0 0 0 0 0 \n"
        files = {f"wider_face_split/wider_face_{split}_bbx_gt.txt": text}
        write_files(tmp_path, f"WIDER_{split}/images/0--x/a.jpg", files=files)
    dataset = read_dataset(tmp_path, default_split="val")
    assert get_names(dataset, tmp_path) == ["WIDER_val/images/0--x/a.jpg"]
    assert (dataset.format, get_objects(dataset)) == ("wider_face", [("face", BUOY[1])])
