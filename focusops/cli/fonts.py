"""Selection of a font that has a glyph for each character of a caption."""

import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import matplotlib
from anyascii import anyascii
from matplotlib.ft2font import FT2Font

# Pillow's default font has few glyphs beyond ASCII. This one covers Latin, Greek and Cyrillic.
DEFAULT_FONT_PATH = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def select_font(text: str) -> tuple[str, str]:
    """Find a way to draw `text` on one line, with no missing glyph.

    Args:
        text: Any string, such as a class name.

    Returns:
        The text to draw and the path of its font. If no installed font covers `text`, the result
        is its ASCII transliteration, which is empty for characters that have none.
    """
    text = " ".join(unicodedata.normalize("NFC", text).split())
    for font_path in _iterate_font_paths():
        if _read_code_points(font_path).issuperset(map(ord, text)):
            return text, font_path
    return "".join(filter(str.isprintable, anyascii(text))).strip(), DEFAULT_FONT_PATH


def _iterate_font_paths() -> Iterator[str]:
    yield DEFAULT_FONT_PATH
    yield from _find_system_fonts()


@cache
def _find_system_fonts() -> list[str]:
    # The first import of this module indexes every font, which most class names do not need.
    from matplotlib import font_manager

    # A family's regular style has the shortest file name, or says "Regular".
    return sorted(
        font_manager.findSystemFonts(), key=lambda path: (len(path.replace("-Regular", "")), path)
    )


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    """Return the characters that a font can draw at any size."""
    try:
        font = FT2Font(font_path)
    except (OSError, RuntimeError):  # fmt: skip
        return frozenset()
    # A Last Resort font maps every character to a placeholder.
    is_usable = font.scalable and "lastresort" not in font.family_name.replace(" ", "").lower()
    return frozenset(font.get_charmap() if is_usable else ())
