// The accumulators of one consumer warp, and the epilogue that stores them.
#pragma once

#include "cuda/spd_conv/loader.cuh"

namespace focusops::cuda {

template <class T, class Tile>
class Accumulator {
 public:
  // `stage` stays in use until `wait` returns.
  __device__ void mma(const Stage<T, Tile>& stage) {
    constexpr int kMmasPerTap = kVectorsPerStep / 2;
    // Large accumulators leave registers for the filters of only one tap. Other warps then occupy
    // the tensor cores between taps.
    constexpr int kTapsPerBatch = kFragmentCount > 2 ? 1 : Tile::kTaps;
#pragma unroll
    for (int first_tap = 0; first_tap < Tile::kTaps; first_tap += kTapsPerBatch) {
      if (first_tap) wait();
      uint32_t filters[kTapsPerBatch * kMmasPerTap][4];
#pragma unroll
      for (int i = 0; i < kTapsPerBatch * kMmasPerTap; ++i) {
        ldmatrix_x4(filters[i],
                    &stage.filters[first_tap + i / kMmasPerTap].at(
                        get_first_row() + lane_id() % 16, i % kMmasPerTap * 2 + lane_id() / 16));
        if constexpr (std::is_same_v<T, float>)
          for (uint32_t& word : filters[i]) word = cvt_rna_tf32(word);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kTapsPerBatch * kMmasPerTap; ++i)
#pragma unroll
        for (int fragment = 0; fragment < kFragmentCount; ++fragment)
          issue_mma<T>(fragments_[fragment], filters[i], stage.inputs,
                       fragment * kMmaN + first_tap + i / kMmasPerTap, i % kMmasPerTap * 2);
      wgmma_commit_group();
    }
  }

  __device__ void wait() {
    wgmma_wait_group();
#pragma unroll
    for (auto& fragment : fragments_) fence_accumulators(fragment);
  }

  // Applies the bias, BatchNorm and activation, and stores the result. `output_offsets` has the
  // offset in the output of each position of the tile, or -1 if it has none.
  __device__ void run_epilogue(const ConvParams<T>& conv, int first_filter,
                               const int64_t* output_offsets) {
    const int filter = first_filter + get_first_row() + lane_id() / 4 * 2,
              filter_count = int(conv.output.channels);
    if (filter >= filter_count) return;
    const bool has_second_filter = filter + 1 < filter_count;
    const ChannelAffine first = get_channel_affine(conv.bias, conv.batch_norm, filter);
    const ChannelAffine second =
        get_channel_affine(conv.bias, conv.batch_norm, filter + has_second_filter);
    const bool can_vectorize = conv.output.channel_stride == 1 && filter_count % 2 == 0;
    T* const output = conv.output.data + filter * conv.output.channel_stride;
#pragma unroll
    for (int first_column = 0; first_column < kColumnsPerLane; first_column += kColumnsPerBatch) {
      Vec2<T> results[kColumnsPerBatch];
      const auto compute_results = [&](Activation activation) {
#pragma unroll
        for (int i = 0; i < kColumnsPerBatch; ++i) {
          constexpr int kColumnsPerFragment = kColumnsPerLane / kFragmentCount;
          const int column = first_column + i;
          const float* const sums =
              fragments_[column / kColumnsPerFragment][column % kColumnsPerFragment / 2] +
              column % 2;
          results[i] =
              cvt_rn_x2<T>(apply_activation(activation, fmaf(sums[0], first.scale, first.shift)),
                           apply_activation(activation, fmaf(sums[2], second.scale, second.shift)));
        }
      };
      if (conv.activation == Activation::silu) {
        compute_results(Activation::silu);
      } else {
        compute_results(conv.activation == Activation::relu ? Activation::relu : Activation::none);
      }
      const auto store_results = [&](auto store) {
#pragma unroll
        for (int i = 0; i < kColumnsPerBatch; ++i) {
          const int64_t offset =
              output_offsets[(first_column + i) / 2 * 8 + lane_id() % 4 * 2 + i % 2];
          if (offset >= 0) store(output + offset, results[i]);
        }
      };
      if (can_vectorize) {
        store_results([](T* dst, Vec2<T> pair) { *reinterpret_cast<Vec2<T>*>(dst) = pair; });
      } else {
        store_results([&](T* dst, Vec2<T> pair) {
          *dst = pair.first;
          if (has_second_filter) dst[conv.output.channel_stride] = pair.second;
        });
      }
    }
  }

 private:
  static constexpr int kFragmentCount = Tile::kPositions / kMmaN;
  static constexpr int kColumnsPerLane = Tile::kPositions / 4;
  static constexpr int kColumnsPerBatch = 32 / sizeof(T);  // the results occupy 16 registers

  __device__ static int get_first_row() { return threadIdx.x / kWarpSize * 16; }

  MmaFragment fragments_[kFragmentCount] = {};
};

}  // namespace focusops::cuda
