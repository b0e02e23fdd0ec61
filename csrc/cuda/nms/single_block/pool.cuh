// Reads the highest-scoring candidates of an image into the pool.
#pragma once

#include "cuda/nms/single_block/histogram.cuh"

namespace focusops::cuda::single_block {

// Returns a mask of the first `load_count` scores, `step` apart, that exceed `threshold`.
template <uint32_t kMaxLoadCount>
__device__ uint32_t get_passing_mask(const float* scores, int64_t step, uint32_t load_count,
                                     float threshold) {
  float values[kMaxLoadCount];
#pragma unroll
  for (uint32_t i = 0; i < kMaxLoadCount; ++i)
    values[i] = i < load_count ? __ldg(scores + i * step) : kRemovedScore<float>;
  uint32_t mask = 0;
#pragma unroll
  for (uint32_t i = 0; i < kMaxLoadCount; ++i) mask |= values[i] > threshold ? 1u << i : 0;
  return mask;
}

// Appends to the empty pool, in arbitrary order, the index of each score above `threshold`. Returns
// their count, or some count above the capacity if they do not fit. Ends with a barrier.
__device__ inline uint32_t list_pool_indices(const Storage& storage,
                                             const CandidateList<float>& candidates,
                                             float threshold) {
  constexpr uint32_t kLoadsPerThread = 12;
  uint32_t& pool_size = storage.fixed().pool_size;
  const float* const scores = candidates.image.scores;
  const int64_t stride = candidates.image.score_stride;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < candidates.size; first += kLoadsPerThread * kThreads) {
    const uint32_t load_count = (candidates.size - first + kThreads - 1) / kThreads;
    // A constant step halves the instructions per score.
    uint32_t mask =
        stride == 1
            ? get_passing_mask<kLoadsPerThread>(scores + first, kThreads, load_count, threshold)
            : get_passing_mask<kLoadsPerThread>(scores + first * stride, kThreads * stride,
                                                load_count, threshold);
    if (mask == 0) continue;
    uint32_t pool_index = atomicAdd(&pool_size, uint32_t(__popc(mask)));
    if (pool_index + __popc(mask) > storage.pool_capacity) break;
#pragma unroll 1
    for (; mask; mask &= mask - 1)
      storage.pool(pool_index++).row = first + find_first_set(mask) * kThreads;
  }
  __syncthreads();
  return pool_size;
}

// Replaces the index in each entry by the candidate. Thread t writes the entries t, t + kThreads,
// and so on, and there is no barrier.
__device__ inline void load_pool_entries(const Storage& storage,
                                         const CandidateList<float>& candidates,
                                         uint32_t pool_size) {
  constexpr uint32_t kLoadsPerThread = 3;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < pool_size; first += kLoadsPerThread * kThreads) {
    ScoredIndex<float> loaded[kLoadsPerThread] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLoadsPerThread; ++i) {
      if (first + i * kThreads >= pool_size) break;
      const uint32_t index = storage.pool(first + i * kThreads).row;
      loaded[i] = {.score = candidates.get_score(index), .row = candidates.get_row(index)};
    }
#pragma unroll
    for (uint32_t i = 0; i < kLoadsPerThread; ++i) {
      if (first + i * kThreads >= pool_size) break;
      const float score =
          loaded[i].score < kInfinity<float> ? loaded[i].score : kRemovedScore<float>;
      storage.pool(first + i * kThreads) = {
          .initial_score = score, .score = score, .row = loaded[i].row};
    }
  }
}

// Returns a threshold above `min_threshold` that fills most of the pool, estimated from a sample.
// Empties the pool, and ends with a barrier.
__device__ inline float estimate_pool_threshold(const Storage& storage,
                                                const CandidateList<float>& candidates,
                                                float min_threshold) {
  constexpr uint32_t kSampleCount = 2048, kSamplesPerThread = kSampleCount / kThreads;
  constexpr float kFillRatio = 0.8f;  // leaves a margin for the sampling error
  float samples[kSamplesPerThread];
#pragma unroll
  for (uint32_t i = 0; i < kSamplesPerThread; ++i)
    samples[i] = candidates.sample_score(threadIdx.x + i * kThreads);
  __syncthreads();
  if (threadIdx.x == 0) storage.fixed().pool_size = 0;
  const auto for_each_sample = [&](auto visit) {
#pragma unroll
    for (const float score : samples)
      if (is_finite_above(score, min_threshold)) visit(score);
  };
  const uint32_t target_count =
      uint32_t(kFillRatio * kSampleCount) * storage.pool_capacity / candidates.size;
  return find_top_k_threshold(for_each_sample, target_count, target_count, min_threshold);
}

}  // namespace focusops::cuda::single_block
