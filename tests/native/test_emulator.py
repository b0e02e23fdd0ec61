"""The emulator must detect each kind of fault that the emulated tests claim to exclude."""

import subprocess

import pytest


def run_fault(emulator, fault):
    return subprocess.run([emulator / "faults", fault], capture_output=True, text=True)


def test_correct_kernel_passes(emulator):
    assert run_fault(emulator, "none").returncode == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no block barrier", "wrong result"),
        ("no group barrier", "wrong result"),
        ("divergent barrier", "barrier"),
        ("shared overrun", "heap-buffer-overflow"),
        ("global overrun", "heap-buffer-overflow"),
    ],
)
def test_emulator_detects_fault(emulator, fault, message):
    process = run_fault(emulator, fault)
    assert process.returncode != 0
    assert message in process.stderr
