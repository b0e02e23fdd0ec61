// Note [Implicit GEMM]
// The convolution is a GEMM in which M is the filters, N is the output positions, and K is (kernel
// row, kernel column, space-to-depth channel). Positions run through every row of every image, and
// a block computes one N tile of them. The three columns of a 3x3 kernel, called taps, read the
// same N tile shifted by one position each, so it is loaded once for all three. For this, each row
// ends with padding positions, which have no output.
#pragma once

#include "common/spd_conv.h"
#include "cuda/fast_divmod.cuh"
#include "cuda/spd_conv/eligibility.h"
#include "cuda/warp.cuh"

namespace focusops::cuda {

template <class T>
struct alignas(kVectorBytes) Vec128 {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  T elements[kSize];
};

// The extent of one mainloop step along K.
constexpr int kVectorsPerStep = 4;

template <class T>
struct ImplicitGemmParams {
  struct Position {
    int image, y, x;
  };

  // An index along K, as offsets from the origin of a window and from the start of a filter.
  struct KOffset {
    int y, x, filter_offset;
    int64_t input_offset;
  };

  ConvParams<T> conv;  // the input and the weight are channels-last
  int position_count, gemm_k, spd_channel_count, filter_size;
  FastDivmod positions_per_row, rows_per_image, channels, scale, spd_channels, kernel_columns,
      m_tile_count;

  static int64_t count_positions_per_row(const ConvParams<T>& conv, int tap_count) {
    // The right padding of one row is also the left padding of the next.
    return conv.output.width + tap_count - 1 - (tap_count > 1 && conv.padding > 0);
  }

  static int64_t count_positions(const ConvParams<T>& conv, int tap_count) {
    return conv.image_count * conv.output.height * count_positions_per_row(conv, tap_count);
  }

  ImplicitGemmParams(const ConvParams<T>& conv, int tap_count, int64_t m_tile_count)
      : conv(conv),
        position_count(int(count_positions(conv, tap_count))),
        gemm_k(int(square(conv.window_size()) * conv.input.channels / tap_count)),
        spd_channel_count(int(square(conv.scale) * conv.input.channels)),
        filter_size(gemm_k * tap_count),
        positions_per_row(count_positions_per_row(conv, tap_count)),
        rows_per_image(conv.output.height),
        channels(conv.input.channels),
        scale(conv.scale),
        spd_channels(spd_channel_count),
        kernel_columns(conv.kernel_size / tap_count),
        m_tile_count(m_tile_count) {}

  __device__ Position decode_position(int position) const {
    const auto [row, x] = positions_per_row.divmod(position);
    const auto [image, y] = rows_per_image.divmod(row);
    return {image, y, x};
  }

  __device__ KOffset decode_k(int k) const {
    const auto [kernel_index, spd_channel] = spd_channels.divmod(k);
    const auto [kernel_y, kernel_x] = kernel_columns.divmod(kernel_index);
    const auto [phase, channel] = channels.divmod(spd_channel);
    const auto [phase_x, phase_y] = scale.divmod(phase);
    const int y = kernel_y * int(conv.scale) + phase_y, x = kernel_x * int(conv.scale) + phase_x;
    return {.y = y,
            .x = x,
            .filter_offset =
                (kernel_y * int(conv.kernel_size) + kernel_x) * spd_channel_count + spd_channel,
            .input_offset = y * conv.input.row_stride + x * conv.input.pixel_stride + channel};
  }
};

// The part of the GEMM that one block computes. Each consumer warp has 16 filters and all
// positions. The last four warps are producers. Without warp specialization, they are also the
// consumers.
template <int kM, int kN, int kTapCount, int kStageCount, int kBlocksPerSm, bool kIsWarpSpecialized>
struct TileConfig {
  static constexpr int kFilters = kM, kPositions = kN, kTaps = kTapCount, kStages = kStageCount;
  static constexpr int kConsumerThreads = kM / 16 * kWarpSize, kProducerThreads = 4 * kWarpSize;
  static constexpr int kThreads = kConsumerThreads + kIsWarpSpecialized * kProducerThreads;
  static constexpr int kMinBlocksPerSm = kBlocksPerSm, kOutputs = kN - (kTaps - 1);
  static_assert(kIsWarpSpecialized || kConsumerThreads == kProducerThreads);
};

}  // namespace focusops::cuda
