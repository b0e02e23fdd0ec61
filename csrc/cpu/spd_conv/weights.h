// Reads weights, scales and biases with one filter per lane.
#pragma once

#include <algorithm>

#include "common/spd_conv.h"
#include "cpu/spd_conv/transpose.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// Converts a space-to-depth channel from the kernels' order (dy, dx, input channel) to the weight's
// order (dx, dy, input channel).
inline int64_t to_weight_channel(const ConvParams<float>& params, int64_t spd_channel) {
  const int64_t channels = params.input.channels, phase = spd_channel / channels;
  return (phase % params.scale * params.scale + phase / params.scale) * channels +
         spd_channel % channels;
}

// Calls `visit(dy, dx, input_channel, taps)` for the space-to-depth channels [begin, end), where
// `taps[i]` has tap i of the filters from `first_filter`. `scratch` is [kFloatLanes * k * k].
template <class Visit>
void for_each_weight_channel(const ConvParams<float>& params, int64_t first_filter, int64_t begin,
                             int64_t end, FloatVector* scratch, Visit visit) {
  const int64_t channels = params.input.channels, tap_count = square(params.kernel_size);
  const int64_t depth = square(params.scale) * channels, filter_stride = depth * tap_count;
  const int64_t filter_count = minimum(kFloatLanes, params.output.channels - first_filter);
  if (filter_count < kFloatLanes) std::fill_n(scratch, kFloatLanes * tap_count, FloatVector{});
  for (int64_t spd_channel = begin; spd_channel < end;) {
    const int64_t phase = spd_channel / channels, input_channel = spd_channel % channels;
    const int64_t dy = phase / params.scale, dx = phase % params.scale;
    const int64_t count = std::min({kFloatLanes, end - spd_channel, channels - input_channel});
    const float* const filters = params.weight + first_filter * filter_stride;
    const int64_t weight_channel = to_weight_channel(params, spd_channel);
    if (params.is_weight_channels_last) {
      for (int64_t tap = 0; tap < tap_count; ++tap)
        transpose(filters + tap * depth + weight_channel, filter_stride, filter_count, count,
                  reinterpret_cast<float*>(scratch + tap), tap_count * kFloatLanes);
    } else {
      transpose(filters + weight_channel * tap_count, filter_stride, filter_count,
                count * tap_count, reinterpret_cast<float*>(scratch), kFloatLanes);
    }
    for (int64_t index = 0; index < count; ++index)
      visit(dy, dx, input_channel + index, scratch + index * tap_count);
    spd_channel += count;
  }
}

// Maps the sums of a vector of filters to their outputs before the activation.
struct FilterAffine {
  FloatVector scale, bias;

  FOCUSOPS_INLINE FloatVector apply(FloatVector sums) const {
    return multiply_add(sums, scale, bias);
  }
};

inline FilterAffine load_affine(const ConvParams<float>& params, int64_t first_filter) {
  const auto load_or = [&](const float* array, float default_value) {
    if (!array) return splat<FloatVector>(default_value);
    return load_n(array + first_filter, /*stride=*/1, params.output.channels - first_filter);
  };
  return {.scale = load_or(params.output_scale, 1), .bias = load_or(params.bias, 0)};
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
