import pytest
from PIL import Image
from support.exports import NAMES, ROW, get_objects, make_coco, write_files

from focusops.data.formats import read_dataset
from focusops.data.formats.coco_images import read_image_ids
from focusops.data.image_files import verify_images
from focusops.data.images import read_image
from focusops.errors import InputError

pytestmark = pytest.mark.unsanitized


def read_yolo_text(directory, text, config=NAMES):
    files = {"labels/a.txt": text, "data.yaml": config}
    return read_dataset(write_files(directory, "images/a.png", files=files))


def read_coco_fields(directory, **fields):
    write_files(directory, "a.png", files={"labels.json": make_coco("a.png", **fields)})
    return read_dataset(directory / "labels.json")


def test_yolo_polygons_tracks_and_comments_among_boxes(tmp_path):
    dataset = read_yolo_text(tmp_path, f"# x\r{ROW}0 0.5 0.2 0.7 0.3 0.6 0.8\n1 .5 .5 .2 .2 7")
    buoy = "buoy", (80, 40, 120, 60)
    assert get_objects(dataset) == [buoy, ("boat", (100, 20, 140, 80)), buoy]
    assert "track id" in dataset.warnings[0]


def test_yolo_keypoints_are_not_a_polygon(tmp_path):
    dataset = read_yolo_text(tmp_path, "1 .5 .5 .2 .2 .1 .1 .9 .9", NAMES + "kpt_shape: [2, 2]")
    assert get_objects(dataset) == [("buoy", (80, 40, 120, 60))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 .5 .5 .2 .2 0.9", "confidence"),
        ("#N/A .5 .5 .2 .2", "expected class"),
        ("1 0,5 0,5 0,2 0,2", "decimals with a point"),
    ],
)
def test_ambiguous_yolo_row_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_yolo_text(tmp_path, text)


def test_utf_16_label_file(tmp_path):
    expected = read_yolo_text(tmp_path, ROW)
    (tmp_path / "labels/a.txt").write_text(ROW, encoding="utf-16")
    assert read_dataset(tmp_path) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"bbox": [60, 45, 80, 10], "attributes": {"rotation": 90.0}}, (95, 10, 105, 90)),
        ({"bbox": [60, 45, 80, 10], "attributes": {"rotation": 330}}, (63, 26, 137, 74)),
        ({"bbox": [], "segmentation": [[10, 20, 50, 25, 30, 60]]}, (10, 20, 50, 60)),
        ({"bbox": [0, 0, 1, 1]}, (0, 0, 1, 1)),
    ],
)
def test_coco_box_forms(tmp_path, fields, expected):
    assert get_objects(read_coco_fields(tmp_path, **fields)) == [("buoy", expected)]


def test_coco_fractions_are_rejected(tmp_path):
    with pytest.raises(InputError, match="fractions of the image's size"):
        read_coco_fields(tmp_path, bbox=[0.4, 0.4, 0.2, 0.2])


def test_coco_values_for_scoring_are_kept(tmp_path):
    (sample,) = read_coco_fields(tmp_path, bbox=[190, 0, 60, 60], area=400).samples
    (annotation,) = sample.annotations
    assert annotation[:5] == ((190, 0, 200, 60), 1, False, (190, 0, 60, 60), 400)
    (sample,) = read_coco_fields(tmp_path, bbox=[900, 0, 5, 5]).samples
    assert (sample.annotations, len(sample.empty_annotations)) == ([], 1)
    (tmp_path / "a.png").unlink()
    assert len(read_dataset(tmp_path / "labels.json", require_images=False).samples) == 1


def test_missing_image_is_not_replaced_by_a_namesake(tmp_path):
    write_files(tmp_path, "train/a.png", files={"1.json": make_coco("/old/val/a.png")})
    with pytest.raises(InputError, match="expected the name of an image"):
        read_dataset(tmp_path / "1.json")
    write_files(tmp_path, files={"2.json": make_coco("x/a.png", "y/a.png")})
    with pytest.raises(InputError, match="listed twice"):
        read_dataset(tmp_path / "2.json")


def test_read_image_ids_prefers_the_longest_match(tmp_path):
    write_files(tmp_path, files={"labels.json": make_coco("x/a.png", "y/a.png", "b.png")})
    paths = [tmp_path / name for name in ("y/a.png", "y/b.png", "y/c.png")]
    assert read_image_ids(tmp_path / "labels.json", paths) == {paths[0]: 1, paths[1]: 2}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_header_gives_the_decoded_size(tmp_path, orientation):
    path, exif = tmp_path / "a.jpg", Image.Exif()
    exif[0x0112] = orientation
    Image.effect_noise((48, 32), 50).save(path, exif=exif)
    assert verify_images([path])[0].image_size == read_image(path).size
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read"):
        verify_images([path])
