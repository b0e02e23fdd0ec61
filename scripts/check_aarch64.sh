#!/usr/bin/env bash
# Cross-compiles the NEON kernels, runs them under qemu, and compares their output with that of this
# x86-64 machine. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
shopt -s globstar
cd "$(dirname "$0")/.."
build_directory=build/cross
mkdir -p $build_directory

flags=(-std=c++20 -O2 -Wall -Wextra -Icsrc -static)

# Usage: compile_program COMPILER INSTRUCTION_SET [LINKER_FLAGS...]
compile_program() {
  local compiler=$1 isa=$2 source contraction objects=()
  shift 2
  for source in tests/cross/main.cpp csrc/cpu/**/*.cpp; do
    # As in CMakeLists.txt, only the convolution may use FMA contraction.
    [[ $source == csrc/cpu/spd_conv/* ]] && contraction=fast || contraction=off
    objects+=("$build_directory/$isa-${source//\//-}.o")
    "$compiler" "${flags[@]}" -DFOCUSOPS_ISA="$isa" -ffp-contract=$contraction \
      -c "$source" -o "${objects[-1]}"
  done
  "$compiler" "${flags[@]}" -o "$build_directory/$isa" "${objects[@]}" "$@"
}

# The host program has only the SSE2 kernels, so the other two tables are aliases of theirs.
sse2_table=_ZN8focusops3cpu4sse212kKernelTableE
compile_program g++ sse2 -Wl,--defsym=_ZN8focusops3cpu{4avx2,6avx512}12kKernelTableE=$sse2_table
compile_program aarch64-linux-gnu-g++ neon

$build_directory/sse2 >$build_directory/sse2.txt
qemu-aarch64 $build_directory/neon >$build_directory/neon.txt
diff $build_directory/{sse2,neon}.txt
echo "NEON matches all $(wc -l <$build_directory/neon.txt) digests, and its convolutions are correct"
