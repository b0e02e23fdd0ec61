import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support.corruption import corrupted_bytes

from focusops.data.images import read_image
from focusops.errors import InputError

pytestmark = pytest.mark.unsanitized
ROTATE_90_DEGREES = 6


def encode_rotated_image(image_format):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: ROTATE_90_DEGREES, ExifTags.Base.Make: "maker"})
    file = io.BytesIO()
    Image.new("RGB", (8, 4)).save(file, image_format, exif=exif)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("image_format", ["jpeg", "png", "tiff", "webp", "bmp"])
@given(data=st.data())
def test_corrupted_image_gives_rgb_or_input_error(tmp_path, monkeypatch, image_format, data):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    path = tmp_path / "a.jpg"
    path.write_bytes(data.draw(corrupted_bytes(encode_rotated_image(image_format))))
    try:
        outcome = read_image(path).mode
    except InputError as error:
        outcome = str(error)
    assert outcome == "RGB" or outcome.startswith(f"{path} cannot be read as an image")


def test_read_image_transposes_despite_exif_tag_of_wrong_type(tmp_path):
    # Changes the Make tag, a string, into XResolution, which must be a number.
    contents = encode_rotated_image("jpeg").replace(b"\1\x0f\0\2", b"\1\x1a\0\2")
    (tmp_path / "a.jpg").write_bytes(contents)
    assert read_image(tmp_path / "a.jpg").size == (4, 8)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_read_image_rejects_32_bit_pixels(tmp_path, mode):
    Image.new(mode, (1, 1)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif .* no known range"):
        read_image(tmp_path / "a.tif")


def test_read_image_converts_grayscale_alpha_and_16_bit_to_rgb(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_90_DEGREES
    Image.new("L", (8, 4), 100).save(tmp_path / "grayscale.jpg", exif=exif)
    Image.new("RGBA", (1, 1)).save(tmp_path / "alpha.png")
    Image.fromarray(np.uint16([[100 * 257]])).save(tmp_path / "16_bit.png")
    images = [read_image(tmp_path / name) for name in ("grayscale.jpg", "alpha.png", "16_bit.png")]
    assert images[0].size == (4, 8)
    assert [image.getpixel((0, 0)) for image in images] == [(100,) * 3, (255,) * 3, (100,) * 3]
