"""Scoring of results files, against pycocotools and the rules of VisDrone's toolkit."""

import json
import random

import numpy as np
import pytest
from PIL import Image
from support.coco import score_with_pycocotools
from support.commands import parse_table, run_cli

from focusops.data.formats import read_dataset
from focusops.data.formats.coco_results import read_results
from focusops.training.ignore_regions import find_ignored_boxes
from focusops.training.metrics import score_results

pytestmark = pytest.mark.unsanitized


def make_record(box, image_id=1, category_id=1, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": box, **fields}


def write_files(directory, annotations, results, image_ids=(1,), names=None):
    """Write a COCO label file, without its images, and a results file. Return both paths."""
    document = {
        "images": [
            {"id": image_id, "file_name": f"{index}.jpg", "width": 200, "height": 100}
            for index, image_id in enumerate(image_ids)
        ],
        "categories": [{"id": key, "name": name} for key, name in (names or {1: "a"}).items()],
        "annotations": [
            {"id": index, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]} | entry
            for index, entry in enumerate(annotations, start=1)
        ],
    }
    (directory / "labels.json").write_text(json.dumps(document))
    (directory / "results.json").write_text(json.dumps(results))
    return directory / "labels.json", directory / "results.json"


def score_files(label_path, results_path, max_detections=1000):
    dataset = read_dataset(label_path, require_images=False)
    return score_results(dataset, read_results(results_path, dataset), max_detections)


@pytest.mark.parametrize("max_detections", [3, 1000])
@pytest.mark.parametrize("image_ids", [(30, 4, 100, 0), ("30", "4", "100", "007"), tuple("dbca")])
def test_ap_equals_pycocotools(tmp_path, image_ids, max_detections):
    """Has tied scores, crowds, `ignore`, `area`, and boxes that are empty or outside the image."""
    rng, annotations, results = random.Random(0), [], []
    names = {9: "a", 2: "b", 5: "no objects"}
    for _ in range(200):
        ids = rng.choice(image_ids), rng.choice([9, 2])
        box = [rng.uniform(-20, 210), rng.uniform(-20, 90), rng.randrange(50), rng.randrange(50)]
        flags = {key: int(rng.random() < 0.1) for key in ("iscrowd", "ignore")}
        annotations.append(make_record(box, *ids, area=box[2] * box[3] * rng.random(), **flags))
        for category_id in (ids[1], ids[1], rng.choice([*names, 77])):
            noisy_box = [value + rng.uniform(0, 3) for value in box]
            results.append(make_record(noisy_box, ids[0], category_id, score=rng.randrange(9) / 9))
    paths = write_files(tmp_path, annotations, results, image_ids, names)
    expected, expected_by_name = score_with_pycocotools(*paths, max_detections)
    report = score_files(*paths, max_detections)
    assert list(report.metrics.values()) == pytest.approx(expected, abs=1e-12)
    assert {name: row["AP"] for name, row in report.metrics_by_class.items()} == pytest.approx(
        {name: expected_by_name[name] for name in "ab"}, abs=1e-12
    )


def test_ap_small_uses_area_field(tmp_path):
    annotations = [make_record([0, 0, 10, 10]), make_record([50, 0, 60, 60], area=400)]
    paths = write_files(tmp_path, annotations, [make_record([0, 0, 10, 10], score=0.9)])
    assert score_files(*paths).metrics["AP small"] == pytest.approx(51 / 101)


def test_ap_counts_over_100_detections_and_accepts_none(tmp_path):
    annotations = [make_record([x, 0, 1, 1]) for x in range(200)]
    results = [entry | {"score": 0.5} for entry in annotations]
    assert score_files(*write_files(tmp_path, annotations, results)).metrics["AP"] == 1
    assert score_files(*write_files(tmp_path, annotations, [])).metrics["AP"] == 0
    assert score_files(*write_files(tmp_path, [], results)).metrics["AP"] is None


def test_eval_prints_precision_and_recall_by_class(tmp_path, capsys):
    annotations = [make_record([x, 0, 10, 10]) for x in (0, 20, 40)]
    # In descending order of score: true, false, true, false, false.
    results = [make_record([x, 0, 10, 10], score=1 / rank) for rank, x in enumerate(
        (0, 100, 20, 120, 140), start=1
    )]  # fmt: skip
    label_path, results_path = write_files(tmp_path, annotations, results, names={1: "行人"})
    run_cli("eval", results_path, label_path)
    ap = (34 + 33 * 2 / 3) / 101
    assert parse_table(capsys.readouterr().out, "class") == {
        "行人": pytest.approx([ap, ap, ap, 2 / 3, 2 / 3, 3], abs=5e-5)
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image_id": 0}, "image_id 0 does not identify one image"),  # 0.jpg has the id 1.
        ({"score": float("nan")}, "score must be a finite number"),
        ({"score": None}, "score must be"),
        ({"bbox": [0, 0, -1, 1]}, "bbox must not have a negative size"),
        ({"bbox": [0, 0, 1]}, "bbox must be"),
    ],
)
def test_eval_rejects_invalid_result(tmp_path, fields, message):
    results = [make_record([0, 0, 1, 1], score=1) | fields]
    label_path, results_path = write_files(tmp_path, [make_record([0, 0, 9, 9])], results)
    with pytest.raises(SystemExit, match=rf"results\.json.*\[0\]: {message}"):
        run_cli("eval", results_path, label_path)


@pytest.mark.parametrize(
    ("box", "expected_ap"),
    [
        ([109, 10, 40, 20], 1),  # Half is in the union, but less is in either region.
        ([110, 10, 42, 20], 0.5),
        ([60, 60, 20, 20], 0.5),  # "Others" is not an ignore region.
        ([160, 60, 5, 5], 1),  # It is inside an object with score 0.
    ],
)
def test_visdrone_ignore_rules(tmp_path, box, expected_ap):
    rows = [
        "10,10,20,20,1,4",
        "100,1,19,40,0,0",
        "120,1,9,40,0,0",
        "101,5,10,10,1,4",  # This object is in a region, so it is not a miss.
        "60,60,20,20,0,11",
        "150,50,30,30,0,4",
    ]
    for name in ("images", "annotations"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/a.jpg")
    (tmp_path / "annotations/a.txt").write_text("".join(f"{row},0,0\n" for row in rows))
    results = [
        make_record(box, "a.jpg", 4, score=0.9),
        make_record([10, 10, 20, 20], "a", 4, score=0.5),
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    report = score_files(tmp_path, tmp_path / "results.json")
    assert report.metrics["AP"] == pytest.approx(expected_ap)
    assert report.object_counts == {"car": 1}


def test_ignored_boxes_match_pixel_mask():
    rng = np.random.default_rng(0)
    for _ in range(20):
        regions, boxes = rng.integers(0, 30, (4, 4)), rng.integers(-4, 60, (100, 4)) / 2
        mask = np.zeros((25, 32), dtype=bool)
        for x, y, w, h in regions.clip(1):
            mask[y - 1 : y + h, x - 1 : x + w] = True
        expected = [
            2 * mask[y : y + h, x : x + w].sum() >= w * h
            for x, y, w, h in (boxes + 0.5).astype(int).clip(1)
        ]
        assert find_ignored_boxes(boxes, regions, (32, 25)).tolist() == expected
