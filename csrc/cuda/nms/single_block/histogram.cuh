// Block-wide reductions and histograms. Every thread of the block calls these functions together.
#pragma once

#include "cuda/nms/single_block/storage.cuh"

namespace focusops::cuda::single_block {

// Replaces each of `values` by its maximum over the block. Contains one barrier, and another must
// follow before the next reduction or scan.
template <int kCount>
__device__ void block_reduce_max(uint32_t (&values)[kCount]) {
  auto& warp_results = Storage::fixed().warp_results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t warp_result = warp_reduce_max(values[i]);
    if (lane_id() == 0) warp_results[i][warp_id()] = warp_result;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_reduce_max(warp_results[i][lane_id() % kWarps]);
}

struct alignas(kBinsPerThread * sizeof(uint32_t)) ThreadBins {
  uint32_t values[kBinsPerThread];
};

__device__ inline ThreadBins& get_thread_bins() {
  return reinterpret_cast<ThreadBins*>(Storage::fixed().bins)[threadIdx.x];
}

// Replaces the count of each bin by the index at which it starts, and sets bins[kBinCount] to the
// total. Begins and ends with a barrier.
__device__ inline void exclusive_scan_bins() {
  FixedStorage& fixed = Storage::fixed();
  __syncthreads();
  ThreadBins bins = get_thread_bins();
  uint32_t thread_sum = 0;
#pragma unroll
  for (const uint32_t count : bins.values) thread_sum += count;
  const uint32_t inclusive_sum = warp_inclusive_sum(thread_sum);
  if (lane_id() == kWarpSize - 1) fixed.warp_results[0][warp_id()] = inclusive_sum;
  __syncthreads();
  uint32_t start = inclusive_sum - thread_sum +
                   warp_reduce_sum(lane_id() < warp_id() ? fixed.warp_results[0][lane_id()] : 0);
#pragma unroll
  for (uint32_t& value : bins.values) {
    const uint32_t count = value;
    value = start;
    start += count;
  }
  get_thread_bins() = bins;
  if (threadIdx.x == kThreads - 1) fixed.bins[kBinCount] = start;
  __syncthreads();
}

// Maps the range of a set of scores onto the bins, highest score first.
class ScoreBins {
 public:
  // `for_each_score(visit)` calls `visit(score)` for this thread's share of the set. Clears the
  // bins, and ends with a barrier.
  template <class ForEachScore>
  __device__ explicit ScoreBins(ForEachScore for_each_score) {
    float min_score = kInfinity<float>, max_score = -kInfinity<float>;
    for_each_score([&](float score) {
      min_score = minimum(score, min_score);
      max_score = maximum(score, max_score);
    });
    get_thread_bins() = {};
    uint32_t keys[] = {~to_descending_key(max_score), to_descending_key(min_score)};
    block_reduce_max(keys);
    min_key_ = ~keys[0];
    shift_ = 32 - __clz((keys[1] - min_key_) / kBinCount);
  }

  __device__ uint32_t get_bin(float score) const {
    return (to_descending_key(score) - min_key_) >> shift_;
  }

  // Only the scores of earlier bins exceed the result.
  __device__ float get_max_score(uint32_t bin) const {
    return from_descending_key<float>(min_key_ + (bin << shift_));
  }

 private:
  uint32_t min_key_, shift_;
};

// Returns a threshold that at most `target_count` of the scores exceed, or `min_threshold` if there
// are at most `max_count` scores. All scores must be finite and exceed `min_threshold`, and
// `max_count` must be at least `target_count`. Ends with a barrier.
template <class ForEachScore>
__device__ float find_top_k_threshold(ForEachScore for_each_score, uint32_t target_count,
                                      uint32_t max_count, float min_threshold) {
  uint32_t* const bins = Storage::fixed().bins;
  const ScoreBins score_bins(for_each_score);
  for_each_score([&](float score) { atomicAdd(&bins[score_bins.get_bin(score)], 1u); });
  exclusive_scan_bins();
  const uint32_t total_count = bins[kBinCount];
  const uint32_t bin =
      kBinsPerThread *
      __syncthreads_count(bins[(threadIdx.x + 1) * kBinsPerThread] <= target_count);
  return total_count <= max_count ? min_threshold : score_bins.get_max_score(bin);
}

}  // namespace focusops::cuda::single_block
