import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.corruption import corrupted_bytes

from focusops.data.annotations import ALL_CLASSES, Annotation
from focusops.data.formats import read_dataset
from focusops.errors import InputError

pytestmark = pytest.mark.unsanitized
COCO = {
    "images": [{"id": 5, "file_name": "images\\a.JPG"}, {"id": 9, "file_name": "images/b.png"}],
    "categories": [{"id": 40, "name": "car"}, {"id": 2, "name": "van"}],
    "annotations": [{"image_id": "5", "category_id": 2.0, "bbox": [10, 5, 20, 10]}],
}
# For each format: the label file, contents with one box in the first image, and that box's class.
FORMATS = {
    "coco": ("labels.json", json.dumps(COCO, indent=1), "van"),
    "yolo": ("labels/a.TXT", "1 0.25 0.25 0.25 0.25\n", "1"),
    "visdrone": ("annotations/a.txt", "10,5,20,10,1,4,0,0\n", "car"),
    "wider": (
        "gt.txt",
        "0--x/a.JPG\n1\n10 5 20 10 0 0 0 0 0 0 \n0--x/b.png\n0\n" + "0 " * 10,
        "face",
    ),
}


def make_coco_text(**fields):
    return json.dumps(COCO | {"annotations": [COCO["annotations"][0] | fields]})


@pytest.fixture
def read_labels(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.JPG", "b.png"):
        Image.new("RGB", (80, 40)).save(tmp_path / "images" / name)
    (tmp_path / "images/._a.JPG").write_text("not an image")

    def read_labels(format_name, text=None):
        file = tmp_path / FORMATS[format_name][0]
        file.parent.mkdir(exist_ok=True)
        text = FORMATS[format_name][1] if text is None else text
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_dataset(tmp_path if format_name in ("yolo", "visdrone") else file)

    return read_labels


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    "transform", [str, lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")]
)
def test_read_dataset_accepts_format_variants(read_labels, format_name, transform):
    dataset = read_labels(format_name, transform(FORMATS[format_name][1]))
    (annotation,), second_annotations = (sample.annotations for sample in dataset.samples)
    assert (annotation.box, list(dataset.classes)[annotation.label], second_annotations) == (
        (10, 5, 30, 15),
        FORMATS[format_name][2],
        [],
    )


def test_read_dataset_handles_ignore_regions_trailing_commas_and_empty_files(read_labels, tmp_path):
    annotations = (
        read_labels("visdrone", "0,0,9,9,0,0,0,0,\n70,30,20,20,1,1,0,0,\n3,3,0,5,1,1,0,0")
        .samples[0]
        .annotations
    )
    assert annotations == [
        Annotation((0, 0, 9, 9), ALL_CLASSES, True, (0, 0, 9, 9), 81),
        Annotation((70, 30, 80, 40), 0, False, (70, 30, 20, 20), 400),
    ]
    assert (
        read_labels("wider", "a.jpg\n1\n1 1 5 5 0 0 0 1 0 0").samples[0].annotations[0].is_ignored
    )
    (tmp_path / "annotations/a.txt").unlink()
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    assert read_labels("yolo", "").classes == {"cat": 0, "dog": 1}


@pytest.mark.parametrize(
    ("format_name", "text", "message"),
    [
        ("yolo", "\n0 0,5 0,5 0,1 0,1", "a.TXT:2: expected class"),
        ("yolo", "0 40 20 10 10", "a.TXT:1: YOLO boxes are fractions"),
        ("yolo", "-1 .5 .5 .1 .1", "a.TXT:1: the class must be"),
        ("yolo", "0 .5 .5 nan .1", "a.TXT:1: expected"),
        ("visdrone", "1,1,-5,5,1,1,0,0", "a.txt:1: .* negative"),
        ("visdrone", "1;1.200;5;5;1;1;0;0", "a.txt:1: 1.200 is ambiguous"),
        ("visdrone", "900,1,5,5,1,1,0,0", "a.txt:1: the box lies outside"),
        ("wider", "c.jpg\n0", "gt.txt:1: expected the name of an image"),
        ("wider", "a.jpg\n2\n1 1 5 5 0 0 0 0 0 0\nb.png\n0", "gt.txt:4: expected x, y"),
        ("wider", "x/a.jpg\n0\ny/a.jpg\n0", "gt.txt:3: .*a.JPG is listed twice"),
        ("yolo", b"\n\xe9", "a.TXT:2: must be saved as UTF-8"),
        pytest.param("coco", "[" * 200_000, "labels.json cannot be read", id="deep"),
        pytest.param("coco", "1" * 5000, "labels.json cannot be read", id="long"),
        pytest.param("coco", make_coco_text(image_id="1" * 5000), "is not listed", id="long id"),
        pytest.param("coco", make_coco_text(bbox=[10**400, 0, 1, 1]), "bbox must be", id="huge"),
        ("coco", make_coco_text(bbox=[True, 0, 1, 1]), r"annotations\[0\]: bbox must be"),
        ("coco", make_coco_text(iscrowd="true"), "iscrowd must be 0 or 1, got 'true'"),
        (
            "coco",
            make_coco_text()[:-1] + ', "annotations": []}',
            "'annotations' two different values",
        ),
        (
            "coco",
            make_coco_text().replace('"van"', '["van"]'),
            r"categories\[1\]: name must be a string",
        ),
        ("coco", '{\n"images": [,', "labels.json:2: not valid JSON"),
        ("coco", json.dumps(COCO | {"categories": []}), r"annotations\[0\]: category_id 2.0"),
        (
            "coco",
            json.dumps(COCO | {"images": COCO["images"] * 2}),
            r"images\[2\]: id 5 is used twice",
        ),
    ],
)
def test_read_dataset_reports_location_of_invalid_input(read_labels, format_name, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(format_name, text)


EXTREME_NUMBERS = [math.nan, math.inf, -math.inf, 1e308, -1e308, 10**400, 1e-320, -1, 0, 0.5, 7]
REPLACEMENT_VALUES = st.sampled_from(
    [*EXTREME_NUMBERS, None, True, [], {}, [[1]], "", "\0", "\ud800", "images"]
)


@st.composite
def mutated_documents(draw, text):
    """`text` with one value replaced, in one of several encodings, or with corrupted bytes."""
    token = draw(st.sampled_from(list(re.finditer(r'"[^"]*"(?!:)|[\d.]+', text))))
    replaced = text[: token.start()] + json.dumps(draw(REPLACEMENT_VALUES)) + text[token.end() :]
    encodings = st.sampled_from(["utf-8"] * 9 + ["utf-16", "utf-16-le", "utf-32"])
    return draw(encodings.map(replaced.encode) | corrupted_bytes(text.encode()))


@pytest.mark.parametrize("format_name", FORMATS)
@given(data=st.data())
def test_mutated_label_file_gives_valid_boxes_or_input_error(read_labels, format_name, data):
    try:
        dataset = read_labels(format_name, data.draw(mutated_documents(FORMATS[format_name][1])))
    except InputError as error:
        dataset = str(error)
    if isinstance(dataset, str):
        assert (
            Path(FORMATS[format_name][0]).name in dataset or "cannot be read as an image" in dataset
        )
        return
    for sample in dataset.samples:
        for (x1, y1, x2, y2), label, is_ignored, *_ in sample.annotations:
            assert 0 <= x1 < x2 <= 80
            assert 0 <= y1 < y2 <= 40
            assert 0 <= label < len(dataset.classes) or (is_ignored and label == ALL_CLASSES)


def test_wider_face_resolves_duplicate_file_names_by_directory(read_labels, tmp_path):
    (tmp_path / "other").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "other/a.jpg")
    dataset = read_labels("wider", "images/a.jpg\n0\nset\\other\\a.jpg\n0")
    assert [sample.image_size for sample in dataset.samples] == [(80, 40), (9, 9)]
    with pytest.raises(InputError, match=r"gt\.txt:1: 'x/a.jpg' could be .*images.* or .*other"):
        read_labels("wider", "x/a.jpg\n0")


def test_label_files_match_case_insensitively_unless_ambiguous(read_labels, tmp_path):
    read_labels("yolo")
    (tmp_path / "labels/B.txt").write_text(FORMATS["yolo"][1])
    assert [len(sample.annotations) for sample in read_labels("yolo").samples] == [1, 1]
    (tmp_path / "labels/a.txt").touch()
    if (tmp_path / "labels/a.txt").samefile(tmp_path / "labels/a.TXT"):
        pytest.skip("this file system ignores case")
    with pytest.raises(InputError, match=r"a\.JPG has two label files"):
        read_labels("yolo")
    (tmp_path / "labels/a.txt").unlink()
    Image.new("RGB", (9, 9)).save(tmp_path / "images/A.png")
    assert [len(sample.annotations) for sample in read_labels("yolo").samples] == [0, 1, 1]


def test_symlinked_directories_are_traversed_once(read_labels, tmp_path):
    (tmp_path / "linked").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "linked/c.png")
    (tmp_path / "images/more").symlink_to(tmp_path / "linked")
    (tmp_path / "linked/back").symlink_to(tmp_path / "images")
    assert [sample.image_path.stem for sample in read_labels("yolo").samples] == ["a", "b", "c"]


def test_relative_and_absolute_paths_give_equal_datasets(read_labels, tmp_path, monkeypatch):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    expected = read_labels("yolo")
    monkeypatch.chdir(tmp_path / "labels")
    assert read_dataset(Path(), Path("../images")) == expected
    with pytest.raises(InputError, match=r"b\.png must be a directory"):
        read_dataset(Path(), Path("../images/b.png"))


def test_read_dataset_reports_truncated_image(read_labels, tmp_path):
    image = tmp_path / "images/b.png"
    image.write_bytes(image.read_bytes()[:50])
    with pytest.raises(InputError, match=r"b\.png cannot be read"):
        read_labels("yolo")
