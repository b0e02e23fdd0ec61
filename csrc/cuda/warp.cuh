// Warp-level primitives. All 32 lanes must call the collective ones together.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace focusops::cuda {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kFullMask = ~0u;

__device__ inline uint32_t lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline uint32_t warp_id() { return threadIdx.x / kWarpSize; }

__device__ inline uint32_t warp_ballot(bool predicate) {
  return __ballot_sync(kFullMask, predicate);
}

__device__ inline uint32_t find_first_set(uint32_t mask) { return __ffs(int(mask)) - 1; }
__device__ inline uint32_t find_last_set(uint32_t mask) { return 31 - __clz(int(mask)); }

// Returns the reduction of `value` over the warp to every lane. The order of operations is fixed.
template <class T, class Reduce>
__device__ T warp_all_reduce(T value, Reduce reduce) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value = reduce(value, __shfl_xor_sync(kFullMask, value, distance));
  return value;
}

__device__ inline uint32_t warp_reduce_max(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return warp_all_reduce(value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
#else
  return __reduce_max_sync(kFullMask, value);
#endif
}

__device__ inline uint32_t warp_reduce_sum(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return warp_all_reduce(value, [](uint32_t a, uint32_t b) { return a + b; });
#else
  return __reduce_add_sync(kFullMask, value);
#endif
}

// Returns the sum of `value` over this lane and all lower ones.
__device__ inline uint32_t warp_inclusive_sum(uint32_t value) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t lower_sum = __shfl_up_sync(kFullMask, value, distance);
    if (lane_id() >= distance) value += lower_sum;
  }
  return value;
}

}  // namespace focusops::cuda
