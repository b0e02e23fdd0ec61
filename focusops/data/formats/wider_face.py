"""WIDER FACE labels: one text file that lists each image's name, face count and faces."""

from collections import deque
from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.formats.text import parse_floats, parse_index, read_lines
from focusops.data.image_files import verify_images
from focusops.data.paths import ImageIndex, find_entry, make_absolute
from focusops.data.splits import parse_split_name
from focusops.errors import InputError

# The location and the ten fields of each face in an image.
Faces = list[tuple[str, list[float]]]


def read_wider_face(label_path: Path, image_directory: Path | None) -> AnnotationSet:
    """Read a data set in the WIDER FACE format.

    Args:
        label_path: The label file.
        image_directory: Contains the images, at any depth. The default is the split's official
            directory, such as `WIDER_val`, or else the directory of `label_path`.

    Returns:
        The samples and their one class. Faces with the `invalid` attribute are marked as ignore
        regions.
    """
    faces_by_image = read_faces(label_path, image_directory)
    samples = verify_images(faces_by_image)
    for sample, faces in zip(samples, faces_by_image.values(), strict=True):
        for location, (x, y, w, h, _blur, _expression, _illumination, invalid, *_) in faces:
            # A negative size counts as zero area in this format, and is not an error.
            box = [x, y, max(w, 0), max(h, 0)]
            sample.add_annotation(box, 0, location, is_ignored=invalid != 0)
    return AnnotationSet(samples, {"face": 0}, "wider_face")


def read_faces(label_path: Path, image_directory: Path | None) -> dict[Path, Faces]:
    """Return the faces of each image. The arguments are as in `read_wider_face`."""
    image_index = ImageIndex(image_directory or _find_image_directory(label_path))
    faces_by_image: dict[Path, Faces] = {}
    lines = deque(read_lines(label_path))
    while lines:
        location, name = lines.popleft()
        image_path = image_index.find_image(location, name)
        if image_path in faces_by_image:
            raise InputError(f"{location}: {image_path} is listed twice")
        faces_by_image[image_path] = _pop_faces(lines, location)
    return faces_by_image


def _find_image_directory(label_path: Path) -> Path:
    directory = make_absolute(label_path).parent
    name = f"WIDER_{parse_split_name(label_path.stem)}"
    return find_entry(directory, name) or find_entry(directory.parent, name) or directory


def _pop_faces(lines: deque[tuple[str, str]], name_location: str) -> Faces:
    """Remove one image's face count and faces from the front of `lines`, and parse them."""
    location, line = lines.popleft() if lines else (name_location, "")
    (count_field,) = parse_floats(location, line, 1, "the number of faces")
    row_count = parse_index(location, "the number of faces", count_field, len(lines) + 1)
    if row_count == 0 and lines and not lines[0][1].strip("0, \t"):
        row_count = 1  # An image with no faces is followed by one row of zeros.
    rows = [lines.popleft() for _ in range(row_count)]
    return [
        (location, parse_floats(location, line, 10, "x, y, w, h and six attributes"))
        for location, line in rows
    ]
