#!/usr/bin/env bash
# Compiles the CUDA kernels and their launchers with nvcc 12.0, the oldest supported version.
# Usage: check_cuda12.sh [NVCC]. Without an argument, micromamba installs nvcc 12.0 temporarily.
# The host compiler must be GCC 12 (set CUDAHOSTCXX), the newest that nvcc 12.0 supports.
# In a template, nvcc 12.0 accepts designated initializers as an argument only after a type name:
# f(Params{.x = 1}), not f({.x = 1}).
set -euo pipefail
cd "$(dirname "$0")/.."
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

nvcc=${1:-}
if [[ -z $nvcc ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "check_cuda12.sh: install micromamba, or pass the path of nvcc as the argument" >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$work_directory/toolkit" --channel conda-forge \
    cuda-version=12.0 cuda-nvcc-impl cuda-cudart-dev
  nvcc=$work_directory/toolkit/bin/nvcc
fi

# The flags are those of cmake/cuda.cmake. sm_80 compiles the mma.sync path, and sm_90a wgmma.
for source in $(find csrc/cuda -name "*.cu"); do
  "$nvcc" -ccbin "${CUDAHOSTCXX:-g++}" -std=c++20 -O3 --fmad=false --expt-relaxed-constexpr -Icsrc \
    -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a \
    -c "$source" -o "$work_directory/kernels.o"
done
echo "The CUDA kernels compile with nvcc $("$nvcc" --version | grep -o 'V[0-9.]*$')"
