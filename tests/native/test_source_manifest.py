"""The check at the start of the test session must detect each way in which a binary is stale."""

import shutil

import pytest
from support.source_manifest import ROOT, check_binary_is_current

from focusops import _C

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def root(tmp_path):
    """A copy of the sources from which `_C` was built."""
    for directory in ("cmake", "csrc", "tests/emulator"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    check_binary_is_current(_C.__file__, "rebuild", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "CMakeLists.txt",
        "cmake/cuda.cmake",
        "csrc/common/metrics.h",
        "csrc/cpu/nms/nms.cpp",
        "csrc/cuda/nms.cu",
    ],
)
def test_edited_source_is_reported(root, name):
    with (root / name).open("a") as file:
        file.write("\n")
    with pytest.raises(pytest.UsageError, match=f"have changed: {name}. Run `rebuild`"):
        check_binary_is_current(_C.__file__, "rebuild", root)


def test_deleted_source_is_reported(root):
    (root / "csrc/cpu/simd.h").unlink()
    with pytest.raises(pytest.UsageError, match=r"csrc/cpu/simd\.h"):
        check_binary_is_current(_C.__file__, "rebuild", root)


def test_binary_without_manifest_is_stale(tmp_path):
    (tmp_path / "old.so").write_bytes(b"\x7fELF")
    with pytest.raises(pytest.UsageError, match="no source manifest"):
        check_binary_is_current(tmp_path / "old.so", "rebuild")
