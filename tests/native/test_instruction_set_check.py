"""scripts/check_instruction_sets.py must detect the faults that CI relies on it to exclude."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_instruction_sets.py"
FLAGS = {"sse2": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f"]}
# Each instruction set compiles its own definition of the shared inline function `scale_values`.
SOURCE = """
typedef float Vector __attribute__((vector_size(64)));
inline __attribute__((noinline)) void scale_values(Vector* values) { *values *= *values; }

namespace focusops::cpu::ISA {
void run_kernel(Vector* values) { scale_values(values); }
extern const decltype(&run_kernel) kKernelTable = run_kernel;
#ifdef DYNAMIC_INITIALIZER
volatile float seed = 1;
float constant = seed * seed;
#endif
}
"""

pytestmark = [
    pytest.mark.unsanitized,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not all(map(shutil.which, ("g++", "objdump"))),
        reason="requires x86-64, GCC and binutils",
    ),
]


def build_and_check(directory, link_order, *extra_flags):
    objects = [directory / f"{name}.o" for name in link_order]
    for name, path in zip(link_order, objects, strict=True):
        flags = ["-O2", "-fPIC", f"-DISA={name}", *FLAGS[name], *extra_flags]
        command = ["g++", "-std=c++20", *flags, "-xc++", "-c", "-", "-o", path]
        subprocess.run(command, input=SOURCE, text=True, check=True)
    binary = directory / "kernels.so"
    subprocess.run(["g++", "-shared", *objects, "-o", binary], check=True)
    return subprocess.run([sys.executable, SCRIPT, binary], capture_output=True, text=True)


def test_oldest_first_link_order_passes(tmp_path):
    process = build_and_check(tmp_path, ["sse2", "avx2", "avx512"])
    assert process.returncode == 0, process.stdout + process.stderr


# With default visibility, the call goes through the procedure linkage table.
@pytest.mark.parametrize("flag", ["-fvisibility=hidden", "-fvisibility=default", "-fcf-protection"])
@pytest.mark.parametrize(
    ("link_order", "affected_sets"),
    [(["avx2", "sse2", "avx512"], ["sse2"]), (["avx512", "sse2", "avx2"], ["sse2", "avx2"])],
)
def test_wrong_link_order_fails(tmp_path, link_order, affected_sets, flag):
    process = build_and_check(tmp_path, link_order, flag)
    assert process.returncode == 1
    assert "scale_values" in process.stdout
    assert [name for name in FLAGS if f"{name} code reaches" in process.stdout] == affected_sets


def test_avx_in_static_initializer_fails(tmp_path):
    process = build_and_check(tmp_path, ["sse2", "avx2", "avx512"], "-DDYNAMIC_INITIALIZER")
    assert process.returncode == 1
    assert "_GLOBAL__sub_I" in process.stdout
