// Decides whether the float32 result for an image meets the convolution's error bound.
//
// Note [Accuracy check]
// The rounding error of a sum is proportional to its terms, not to its result. So float32 misses
// the bound where large terms cancel, as with a zero-mean filter on pixels with a large offset.
// Winograd's transforms also overflow before the true sums do, and spread a non-finite input over
// a tile. After the float32 kernels, the error of each image is estimated from the largest sum and
// a sample of the terms. Unless some output is large enough for that error, the image is computed
// again in float64. An ordinary image passes after a few outputs have been read.
#pragma once

#include <atomic>
#include <cmath>
#include <functional>
#include <vector>

#include "common/spd_conv.h"
#include "cpu/buffer.h"
#include "cpu/interrupt.h"
#include "cpu/simd.h"
#include "cpu/spd_conv/winograd_transforms.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// The documented bound on the error, relative to the largest output of the image.
constexpr float kErrorBound = 1e-5f;
// The error relative to the largest sum. This constant and those of `get_error_per_term_norm` are
// upper limits of the errors measured on random filters with up to 9,216 weights.
constexpr float kErrorPerSum = 1e-6f;

inline bool uses_winograd(const ConvParams<float>& params) {
  return params.kernel_size == winograd::kFilterSize && params.stride == 1;
}

// Returns the error relative to the Euclidean norm of a sum's terms.
inline float get_error_per_term_norm(const ConvParams<float>& params) {
  if (uses_winograd(params)) return 2.5e-6f;
  // The direct kernel adds the terms of one window row in sequence.
  return 4e-7f + 1e-7f * std::sqrt(float(params.window_size() * params.input.channels));
}

// Returns the larger absolute value in each lane, or NaN if either is NaN. As integers, absolute
// values have the same order, and NaN is above infinity.
FOCUSOPS_INLINE FloatVector merge_magnitudes(FloatVector magnitudes, FloatVector values) {
  using Integers = Vector<int32_t>;
  return bit_cast<FloatVector>(
      maximum(bit_cast<Integers>(magnitudes), bit_cast<Integers>(absolute(values))));
}

// The largest absolute sum of each image, after the output scale and before the bias.
class MaxSumTracker {
 public:
  explicit MaxSumTracker(int64_t image_count) : max_bits_(image_count) {}

  // `magnitudes` is a result of `merge_magnitudes`. Any thread may call this.
  FOCUSOPS_INLINE void update(int64_t image, FloatVector magnitudes) {
    const uint32_t bits = bit_cast<uint32_t>(reduce_lanes(magnitudes, merge_magnitudes)[0]);
    uint32_t current_bits = max_bits_[image].load(std::memory_order_relaxed);
    while (current_bits < bits && !max_bits_[image].compare_exchange_weak(current_bits, bits)) {
    }
  }

  float get_max_sum(int64_t image) const { return bit_cast<float>(max_bits_[image].load()); }

 private:
  std::vector<std::atomic<uint32_t>> max_bits_;  // [image_count]
};

// Returns the typical magnitude of the input that each weight of a filter multiplies, in the
// weight's memory order. An offset that causes cancellation is smooth, so four pixels suffice.
inline Buffer<float> sample_input_magnitudes(const ConvParams<float>& params, int64_t image) {
  const Tensor4dView<const float>& input = params.input;
  const int64_t top = input.height / 4, bottom = 3 * input.height / 4;
  const int64_t left = input.width / 4, right = 3 * input.width / 4;
  const float* const pixels[] = {
      input.get_pointer(image, top, left), input.get_pointer(image, top, right),
      input.get_pointer(image, bottom, left), input.get_pointer(image, bottom, right)};
  const int64_t repeat_count = params.is_weight_channels_last ? 1 : square(params.kernel_size);
  const int64_t period = input.channels * repeat_count;
  const int64_t filter_size = input.channels * square(params.window_size());
  Buffer<float> magnitudes = allocate_uninitialized<float>(filter_size);
  for (int64_t channel = 0; channel < input.channels; channel += kFloatLanes) {
    const int64_t count = minimum(kFloatLanes, input.channels - channel);
    FloatVector mean{};
    for (const float* pixel : pixels)
      mean +=
          absolute(load_n(pixel + channel * input.channel_stride, input.channel_stride, count)) *
          (1.f / std::size(pixels));
    if (repeat_count == 1) {
      store_n(&magnitudes[channel], /*stride=*/1, count, mean);
    } else {
      for (int64_t lane = 0; lane < count; ++lane)
        std::fill_n(&magnitudes[(channel + lane) * repeat_count], repeat_count, mean[lane]);
    }
  }
  for (int64_t offset = period; offset < filter_size; offset += period)
    std::copy_n(magnitudes.get(), period, &magnitudes[offset]);
  return magnitudes;
}

// Returns the largest Euclidean norm of one filter's scaled terms, estimated from one vector of
// weights in every `step`.
inline float estimate_term_norm(const ConvParams<float>& params, const float* input_magnitudes,
                                int64_t step) {
  const int64_t filter_size = params.input.channels * square(params.window_size());
  float max_squared_norm = 0;
  int64_t first_vector = 0;
  for (int64_t filter = 0; filter < params.output.channels; ++filter) {
    const float* const weights = params.weight + filter * filter_size;
    FloatVector squares{};
    for (int64_t index = first_vector * kFloatLanes; index < filter_size;
         index += step * kFloatLanes)
      squares += square(load_n(weights + index, /*stride=*/1, filter_size - index) *
                        load_n(input_magnitudes + index, /*stride=*/1, filter_size - index));
    const float scale = params.output_scale ? params.output_scale[filter] : 1;
    const float squared_norm = reduce_lanes(squares, std::plus<FloatVector>())[0] * square(scale);
    max_squared_norm = maximum(squared_norm, max_squared_norm);
    // Successive filters sample different weights.
    first_vector = first_vector + 1 < step ? first_vector + 1 : 0;
  }
  return std::sqrt(max_squared_norm * float(step));
}

// Returns the `step` for which `estimate_term_norm` takes well under 1% of the convolution's time.
inline int64_t get_weight_sampling_step(const ConvParams<float>& params) {
  constexpr int64_t kStepForOnePixel = 1 << 13, kMinSampledWeights = 1 << 11;
  const int64_t filter_size = params.input.channels * square(params.window_size());
  const int64_t step = std::min({kStepForOnePixel / (params.output.height * params.output.width),
                                 params.output.channels * filter_size / kMinSampledWeights,
                                 filter_size / kFloatLanes});
  return maximum<int64_t>(step, 1);
}

// Returns whether the absolute value of any output of `image` is at least `threshold`.
inline bool has_output_of_magnitude(const Tensor4dView<float>& output, int64_t image,
                                    float threshold) {
  const float* const values = output.get_pointer(image, /*y=*/0, /*x=*/0);
  const int64_t count = output.channels * output.height * output.width;
  InterruptPoller poller;
  for (int64_t index = 0; index < count; index += kFloatLanes) {
    const FloatVector magnitudes = absolute(load_n(values + index, /*stride=*/1, count - index));
    if (compare_gt_mask</*kOrEqual=*/true>(magnitudes, splat<FloatVector>(threshold))) return true;
    poller.add_work(1);
  }
  return false;
}

inline bool meets_error_bound(const ConvParams<float>& params, int64_t image, float max_sum) {
  if (!std::isfinite(max_sum)) return false;
  const Buffer<float> input_magnitudes = sample_input_magnitudes(params, image);
  const auto passes_with_step = [&](int64_t step) {
    const float term_norm = estimate_term_norm(params, input_magnitudes.get(), step);
    const float error =
        maximum(get_error_per_term_norm(params) * term_norm, kErrorPerSum * max_sum);
    return has_output_of_magnitude(params.output, image, error / kErrorBound);
  };
  // A sample that contains an outlier overestimates the norm, so all weights confirm a failure.
  const int64_t step = get_weight_sampling_step(params);
  return passes_with_step(step) || (step > 1 && passes_with_step(1));
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
