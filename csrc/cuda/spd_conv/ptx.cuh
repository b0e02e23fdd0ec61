// One wrapper per PTX instruction, named as in the PTX manual. The emulator defines its own.
#pragma once

#include <cuda_runtime.h>

#include "common/half.h"

namespace focusops::cuda {

template <class T>
struct alignas(2 * sizeof(T)) Vec2 {
  T first, second;
};

}  // namespace focusops::cuda

#ifndef __CUDACC__
#include "emulated_ptx.h"
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace focusops::cuda {

// These instructions require sm_80. The host never launches their kernels as older code.
#if __CUDA_ARCH__ >= 800
#define FOCUSOPS_PTX(...) asm volatile(__VA_ARGS__)
#else
#define FOCUSOPS_PTX(...) __trap()
#pragma nv_diag_suppress 177
#endif

// Converts two floats to `T`, rounding to nearest even.
template <class T>
__device__ Vec2<T> cvt_rn_x2(float first, float second) {
  if constexpr (std::is_same_v<T, float>) return {first, second};
  if constexpr (std::is_same_v<T, Half>)
    return bit_cast<Vec2<T> >(__floats2half2_rn(first, second));
  if constexpr (std::is_same_v<T, BFloat16>)
    return bit_cast<Vec2<T> >(__floats2bfloat162_rn(first, second));
}

// Equals `widen`, in one instruction.
template <class T>
__device__ float cvt_f32(T x) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(__ushort_as_half(uint16_t(x)));
  } else {
    return widen(x);
  }
}

// Unlike an ordinary load, this may be reordered with stores.
template <class T>
__device__ T load_global_nc(const T* src) {
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  return bit_cast<T>(__ldg(reinterpret_cast<const Word*>(src)));
}

// A block barrier that, unlike `__syncthreads`, warps may reach in different branches.
__device__ inline void barrier_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ inline uint32_t cvta_to_shared(const void* ptr) {
  return uint32_t(__cvta_generic_to_shared(ptr));
}

// Rounds the float32 in `bits` to TF32.
__device__ inline uint32_t cvt_rna_tf32(uint32_t bits) {
  FOCUSOPS_PTX("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Starts a 16-byte copy to shared memory. If `predicate` is false, it writes zeros and does not
// read `src`.
__device__ inline void cp_async_16(void* dst, const void* src, bool predicate) {
  FOCUSOPS_PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(cvta_to_shared(dst)),
               "l"(src), "r"(predicate ? 16 : 0) : "memory");
}

__device__ inline void cp_async_commit_group() {
  FOCUSOPS_PTX("cp.async.commit_group;" :: : "memory");
}

template <int kMaxPendingGroups>
__device__ void cp_async_wait_group() {
  FOCUSOPS_PTX("cp.async.wait_group %0;" ::"n"(kMaxPendingGroups) : "memory");
}

// Lanes 8i to 8i + 7 pass the 16-byte rows of matrix i. Lane 4r + w receives word w of row r of
// each matrix.
__device__ inline void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  FOCUSOPS_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
               "=r"(words[1]), "=r"(words[2]),
               "=r"(words[3]) : "r"(cvta_to_shared(row)) : "memory");
}

// d (16 x 8) += a (16 rows of 8 words) times the transpose of b (8 rows of 8 words), per warp.
template <class T>
__device__ void mma_sync(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define FOCUSOPS_MMA(shape, type)                                                               \
  FOCUSOPS_PTX("mma.sync.aligned." shape ".row.col.f32." type "." type                          \
               ".f32 "                                                                          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]),  \
               "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
               "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, float>) FOCUSOPS_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, Half>) FOCUSOPS_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, BFloat16>) FOCUSOPS_MMA("m16n8k16", "bf16");
}

}  // namespace focusops::cuda
#endif
