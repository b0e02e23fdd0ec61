import gc
import mmap
from pathlib import Path

import pytest
from support.op_samples import make_op_samples, run_op_sample

import focusops

STATM_PATH = Path("/proc/self/statm")
pytestmark = [pytest.mark.large, pytest.mark.skipif(not STATM_PATH.exists(), reason="needs Linux")]
SAMPLES = make_op_samples(16)


def assert_no_memory_growth(call):
    def measure_resident_bytes(count):
        for _ in range(count):
            call()
        gc.collect()
        return int(STATM_PATH.read_text().split()[1]) * mmap.PAGESIZE

    # The smallest possible leak, 16 bytes per call, exceeds this limit.
    before = measure_resident_bytes(2000)
    assert measure_resident_bytes(100_000) - before < 2**20


def call_with_invalid_input(op, *arguments):
    with pytest.raises((ValueError, RuntimeError)):
        op(*arguments)


@pytest.mark.parametrize("name", SAMPLES)
def test_ops_do_not_leak_memory(name):
    op, arrays = SAMPLES[name]

    def call():
        run_op_sample(name, op, [x.clone() for x in arrays])
        call_with_invalid_input(op, arrays[0][:, :3], *arrays[1:])
        if name != "spd_conv2d":
            op(*(x.numpy().copy() for x in arrays))

    assert_no_memory_growth(call)


def test_kernel_error_does_not_leak_memory():
    boxes, scores, labels = SAMPLES["siou_soft_nms"][1]
    assert_no_memory_growth(
        lambda: call_with_invalid_input(focusops.soft_nms, boxes.clone(), scores, labels + 0.5)
    )
