// The tensor-core product of 16 rows in a warp's registers and 64 rows in shared memory. On sm_90a
// it is an asynchronous wgmma by four warps. Elsewhere it is mma.sync, and the fences are no-ops.
#pragma once

#include "cuda/spd_conv/ptx.cuh"
#include "cuda/warp.cuh"

namespace focusops::cuda {

constexpr int kMmaN = 64;

// One 16 x 8 `mma_sync` accumulator per 8 columns.
using MmaFragment = float[kMmaN / 8][4];

// Rows of four 16-byte vectors in PTX's 64-byte swizzle mode, so that eight consecutive rows have
// no bank conflicts. wgmma derives the swizzle from the address, which must be a multiple of 512.
template <class Vector, int kRowCount>
struct SwizzledRows {
  static_assert(kRowCount % 8 == 0);
  Vector vectors[kRowCount][4];

  __device__ Vector& at(int row, int column) { return vectors[row][column ^ (row >> 1 & 3)]; }
  __device__ const Vector& at(int row, int column) const {
    return vectors[row][column ^ (row >> 1 & 3)];
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define FOCUSOPS_HOPPER_PTX(instruction) asm volatile(instruction::: "memory")

// d += a times the transpose of 64 rows of two vectors of `b`, from (`first_row`, `first_column`).
template <class T, class Rows>
__device__ void issue_mma(MmaFragment& d, const uint32_t (&a)[4], const Rows& b, int first_row,
                          int first_column) {
  // Fields of the matrix descriptor. Addresses and strides are in units of 16 bytes.
  constexpr uint64_t kSwizzle64Bytes = uint64_t{2} << 62,
                     kStrideOfEightRows = uint64_t{512 / 16} << 32;
  const uint64_t descriptor =
      kSwizzle64Bytes | kStrideOfEightRows | cvta_to_shared(&b) / 16 + 4 * first_row + first_column;
#define FOCUSOPS_D4(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define FOCUSOPS_WGMMA(shape, type, suffix)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type                         \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17," \
               " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"           \
               " {%32, %33, %34, %35}, %36, 1, 1, 1" suffix ";"                                    \
               : FOCUSOPS_D4(0), FOCUSOPS_D4(1), FOCUSOPS_D4(2), FOCUSOPS_D4(3), FOCUSOPS_D4(4),   \
                 FOCUSOPS_D4(5), FOCUSOPS_D4(6), FOCUSOPS_D4(7)                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
  if constexpr (std::is_same_v<T, float>) FOCUSOPS_WGMMA("m64n64k8", "tf32", "");
  if constexpr (std::is_same_v<T, Half>) FOCUSOPS_WGMMA("m64n64k16", "f16", ", 0");
  if constexpr (std::is_same_v<T, BFloat16>) FOCUSOPS_WGMMA("m64n64k16", "bf16", ", 0");
}

// Prevents the compiler from moving reads of `d` above `wgmma_wait_group`.
__device__ inline void fence_accumulators(MmaFragment& d) {
#pragma unroll
  for (int i = 0; i < kMmaN / 8; ++i) asm volatile("" : FOCUSOPS_D4(i)::"memory");
}

#else

#define FOCUSOPS_HOPPER_PTX(instruction)

template <class T, class Rows>
__device__ void issue_mma(MmaFragment& d, const uint32_t (&a)[4], const Rows& b, int first_row,
                          int first_column) {
#pragma unroll
  for (int i = 0; i < kMmaN / 8; i += 2) {
    uint32_t b_fragment[4];
    ldmatrix_x4(b_fragment, &b.at(first_row + 8 * i + lane_id() / 16 * 8 + lane_id() % 8,
                                  first_column + lane_id() / 8 % 2));
    mma_sync<T>(d[i], a, b_fragment);
    mma_sync<T>(d[i + 1], a, b_fragment + 2);
  }
}

__device__ inline void fence_accumulators(MmaFragment&) {}

#endif

// Goes between a thread's stores to shared memory and the barrier after which wgmma reads them.
__device__ inline void fence_async_proxy() {
  FOCUSOPS_HOPPER_PTX("fence.proxy.async.shared::cta;");
}
__device__ inline void wgmma_fence() { FOCUSOPS_HOPPER_PTX("wgmma.fence.sync.aligned;"); }
__device__ inline void wgmma_commit_group() {
  FOCUSOPS_HOPPER_PTX("wgmma.commit_group.sync.aligned;");
}
__device__ inline void wgmma_wait_group() {
  FOCUSOPS_HOPPER_PTX("wgmma.wait_group.sync.aligned 0;");
}

}  // namespace focusops::cuda
