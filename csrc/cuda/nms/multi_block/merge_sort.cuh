// A merge sort by a block group inside a running kernel, where a library sort cannot be launched.
#pragma once

#include "common/candidates.h"
#include "cuda/block_group.cuh"

namespace focusops::cuda {

// The low kIndexBits of `secondary` hold a candidate's index or row. These are unique, so the order
// is total.
struct alignas(16) SortKey {
  static constexpr int kIndexBits = 28;
  static_assert(kMaxCandidates <= 1 << kIndexBits);

  uint64_t primary, secondary;

  __device__ uint32_t index() const { return secondary & ((1 << kIndexBits) - 1); }

  __device__ bool operator<(const SortKey& other) const {
    return (primary < other.primary) | ((primary == other.primary) & (secondary < other.secondary));
  }
};

// Interleaves several binary searches, so that their memory latencies overlap. `counts[search]`
// must start at 0, and becomes the number of indices below 2 * `first_step` - 1 for which
// `is_before(search, index)` is true.
template <int kSearchCount, class IsBefore>
__device__ void batched_lower_bound(uint32_t (&counts)[kSearchCount], uint32_t first_step,
                                    IsBefore is_before) {
  for (uint32_t step = first_step; step; step /= 2)
#pragma unroll
    for (int search = 0; search < kSearchCount; ++search)
      counts[search] += is_before(search, counts[search] + step - 1) ? step : 0;
}

// Sorts `count` keys, and returns `keys` or `temp_keys`, whichever holds the result. Ends with a
// barrier. Each pass finds the output index of a key by counting the smaller keys in each run.
__device__ inline SortKey* merge_sort(BlockGroup& group, SortKey* keys, SortKey* temp_keys,
                                      uint32_t count) {
  constexpr uint32_t kWays = 8;
  for (uint32_t run_length = 1; run_length < count; run_length *= kWays) {
    for (uint32_t index = group.thread_rank(); index < count; index += group.num_threads()) {
      const SortKey key = keys[index];
      const uint32_t merge_start = index & ~(kWays * run_length - 1);
      uint32_t smaller_counts[kWays] = {}, output_index = merge_start;
      batched_lower_bound(smaller_counts, run_length, [&](uint32_t way, uint32_t offset) {
        const uint32_t other = merge_start + way * run_length + offset;
        const SortKey other_key = keys[offset < run_length && other < count ? other : index];
        return other_key < key;
      });
#pragma unroll
      for (const uint32_t smaller_count : smaller_counts) output_index += smaller_count;
      temp_keys[output_index] = key;
    }
    SortKey* const merged = temp_keys;
    temp_keys = keys;
    keys = merged;
    // While the merges of the next pass fit a block, each block reads only keys that it wrote.
    if (run_length * kWays < count && blockDim.x % (uint64_t{run_length} * kWays * kWays) == 0) {
      __syncthreads();
    } else {
      group.sync();
    }
  }
  return keys;
}

}  // namespace focusops::cuda
