// Inference-mode BatchNorm as a scale and a shift for each output channel of a convolution.
//
// Note [BatchNorm in the epilogue]
// The kernels read the statistics in each call, and scale their sums instead of the weights. So a
// fused model keeps no folded weights, which an edit of the model would make stale.
#pragma once

#include "common/fast_math.h"
#include "common/half.h"

namespace focusops {

// The arrays are all float32 or all of the convolution's dtype.
struct BatchNormParams {
  const void* running_mean = nullptr;  // [K], or null if there is no BatchNorm
  const void* running_var = nullptr;   // [K]
  const void* weight = nullptr;        // [K], or null
  const void* bias = nullptr;          // [K], or null
  float eps = 0;
  bool is_float32 = true;
};

struct ChannelAffine {
  float scale, shift;
};

// Returns the map from the sum of `channel` to its output before the activation. `conv_bias` may be
// null.
template <class T>
FOCUSOPS_INLINE ChannelAffine get_channel_affine(const T* conv_bias, const BatchNormParams& norm,
                                                 int64_t channel) {
  const T raw_conv_bias = conv_bias ? conv_bias[channel] : T{};
  if (!norm.running_mean) return {1, widen(raw_conv_bias)};
  const auto compute = [&](auto zero) -> ChannelAffine {
    // No branch separates the loads, so that a GPU waits for them only once.
    const auto load = [&](const void* array) {
      return static_cast<const decltype(zero)*>(array ? array : norm.running_mean)[channel];
    };
    const auto mean = load(norm.running_mean), variance = load(norm.running_var);
    const auto weight = load(norm.weight), bias = load(norm.bias);
    const float scale = (norm.weight ? widen(weight) : 1) * fast_rsqrt(widen(variance) + norm.eps);
    return {scale, (widen(raw_conv_bias) - widen(mean)) * scale + (norm.bias ? widen(bias) : 0)};
  };
  return norm.is_float32 ? compute(float{}) : compute(T{});
}

}  // namespace focusops
