"""Device selection, and the conditions under which the CUDA convolution kernel is used."""

import subprocess

import pytest
import torch

from focusops import _C

requires_cuda_build = pytest.mark.skipif(_C.cuda_build is None, reason="built without CUDA")


def supports_implicit_gemm(device_index, x_shape):
    return _C.supports_implicit_gemm(device_index, x_shape, (16, 32, 3, 3), 2, 2, 1, 1)


def test_device_checks_pass_on_emulated_devices(emulator):
    process = subprocess.run([emulator / "device_checks"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_implicit_gemm_rejects_input_past_size_limit(cuda_kernels):
    x = torch.zeros((), device=cuda_kernels).expand(1, 1, 2**16, 2**15)
    weight = torch.ones(1, 1, 1, 1, device=cuda_kernels)
    with pytest.raises((ValueError, RuntimeError), match="at most 1073741824 input elements"):
        torch.ops.focusops.implicit_gemm(x, weight, None, 1, 4096, 0, "none", False)


@requires_cuda_build
def test_implicit_gemm_is_unsupported_on_missing_device():
    assert not supports_implicit_gemm(torch.cuda.device_count(), (1, 8, 64, 64))


@pytest.mark.gpu
@requires_cuda_build
def test_implicit_gemm_support_follows_gpu_and_size():
    has_tensor_cores = torch.cuda.get_device_capability(0) >= (8, 0)
    assert supports_implicit_gemm(0, torch.Size([1, 8, 64, 64])) == has_tensor_cores
    assert not supports_implicit_gemm(0, (0, 8, 64, 64))
    assert not supports_implicit_gemm(0, (2**16, 8, 64, 64))
