// The parameters of the spd_conv kernels: space-to-depth followed by a convolution, as in Sunkara
// and Luo, "No More Strided Convolutions or Pooling", 2022.
#pragma once

#include "common/batch_norm.h"
#include "common/enum_names.h"
#include "common/fast_math.h"

namespace focusops {

enum class Activation { none, relu, silu };

inline constexpr EnumName<Activation> kActivationNames[] = {
    {"none", Activation::none}, {"relu", Activation::relu}, {"silu", Activation::silu}};

template <class V>
FOCUSOPS_INLINE V apply_activation(Activation activation, V x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu) return x < 0 ? V{} : x;
  const V exponential = fast_exp(-absolute(x));  // at most 1, so SiLU cannot overflow
  return fast_divide(x < 0 ? x * exponential : x, exponential + 1);
}

template <class T>
struct Tensor4dView {
  T* data;  // [B, channels, height, width]
  int64_t channels, height, width;
  int64_t image_stride, channel_stride, row_stride, pixel_stride;

  FOCUSOPS_INLINE int64_t get_offset(int64_t image, int64_t y, int64_t x) const {
    return image * image_stride + y * row_stride + x * pixel_stride;
  }

  FOCUSOPS_INLINE T* get_pointer(int64_t image, int64_t y, int64_t x) const {
    return data + get_offset(image, y, x);
  }
};

// The upper limit of `scale`, `stride` and `padding`, which keeps window offsets within an int.
constexpr int64_t kMaxConvOption = 1 << 12;

// Note [The strided form]
// Space-to-depth by `scale` followed by a k x k convolution equals one convolution of the input
// itself, with a window of scale * k pixels and a stride of scale * stride.
template <class T>
struct ConvParams {
  Tensor4dView<const T> input;  // [B, C, H, W]
  Tensor4dView<T> output;       // [B, K, output height, output width]
  const T* weight;              // [K, scale * scale * C, k, k], channels in "spd" order
  const T* bias;                // [K], or null
  int64_t image_count, kernel_size, scale, stride, padding;
  Activation activation;
  // CUDA only. It applies between the bias and the activation.
  BatchNormParams batch_norm{};
  // CPU only. BatchNorm arrives folded into `bias` and this factor of the sums: [K], or null.
  const float* output_scale = nullptr;
  // CPU only. If true, `weight` is stored as [K, k, k, scale * scale * C].
  bool is_weight_channels_last = false;

  FOCUSOPS_INLINE int64_t window_size() const { return kernel_size * scale; }

  // Returns the first input row or column in the window of `output_position`. It is negative if
  // the window starts in the padding.
  FOCUSOPS_INLINE int64_t window_start(int64_t output_position) const {
    return (output_position * stride - padding) * scale;
  }
};

}  // namespace focusops
