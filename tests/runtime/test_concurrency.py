import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.boxes import make_clustered_boxes
from support.op_samples import make_op_samples, run_op_sample

from focusops import siou_soft_nms


def assert_results_match(name, actual, expected):
    """Compare bitwise, except for the convolution, whose gradients torch may sum in any order."""
    scale = max(x.abs().max().item() for x in expected) if name == "spd_conv2d" else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * scale)


@pytest.mark.unsanitized
def test_concurrent_calls_match_serial_calls(device):
    torch.set_num_threads(2)
    # The sizes differ, so that a buffer that threads share by mistake corrupts a result.
    samples = [make_op_samples(1000 + 400 * seed, seed, device) for seed in range(8)]
    calls = [(name, *sample[name]) for name in samples[0] for sample in samples * 2]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: run_op_sample(*call), calls))
    for result, call in zip(results, calls, strict=True):
        assert_results_match(call[0], result, run_op_sample(*call))


def test_nms_releases_gil():
    inputs, finished = make_clustered_boxes(200_000), []

    def run_nms():
        siou_soft_nms(*inputs)
        finished.append(True)

    # With no forced thread switches, start() returns early only if the op releases the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker = threading.Thread(target=run_nms)
        worker.start()
        overlapped = not finished
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert overlapped


def assert_ops_run_in_forked_child():
    torch.set_num_threads(2)
    calls = make_op_samples(3000)
    expected = {name: run_op_sample(name, *call) for name, call in calls.items()}
    forward_results = {name: op(*tensors) for name, (op, tensors) in calls.items()}

    def run_child():
        actual = {name: calls[name][0](*calls[name][1]) for name in forward_results}
        # As in a DataLoader worker: gradients use torch's thread pool, which would deadlock.
        torch.set_num_threads(1)
        torch.testing.assert_close(actual, forward_results, rtol=0, atol=0)
        for name, call in calls.items():
            assert_results_match(name, run_op_sample(name, *call), expected[name])

    child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_ops_run_in_child_forked_after_thread_pool_use():
    """Uses a new process, as torch rejects backward after a fork once autograd has threads."""
    parent = multiprocessing.get_context("spawn").Process(target=assert_ops_run_in_forked_child)
    parent.start()
    parent.join()
    assert parent.exitcode == 0
