// Checks the arguments of the convolution ops, allocates their output, and makes ConvParams.
#pragma once

#include <optional>

#include "common/spd_conv.h"
#include "ops/allocate.h"
#include "ops/conv_epilogue.h"

namespace focusops::ops {

// The dimensions of each memory format, from innermost to outermost.
inline const std::vector<size_t> kContiguousDimOrder{3, 2, 1, 0}, kChannelsLastDimOrder{1, 3, 2, 0};

template <class T>
Tensor4dView<T> make_4d_view(T* data, const Tensor& tensor) {
  return {.data = data,
          .channels = tensor.size(1),
          .height = tensor.size(2),
          .width = tensor.size(3),
          .image_stride = tensor.stride(0),
          .channel_stride = tensor.stride(1),
          .row_stride = tensor.stride(2),
          .pixel_stride = tensor.stride(3)};
}

// Returns whether the 4D `tensor` is dense in channels-last order.
inline bool is_dense_channels_last(const Tensor& tensor) {
  int64_t expected_stride = 1;
  for (const size_t dim : kChannelsLastDimOrder) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != expected_stride) return false;
    expected_stride *= tensor.size(dim);
  }
  return true;
}

struct SpdConvArguments {
  const Tensor& x;             // [B, C, H, W]
  Tensor weight;               // [K, scale * scale * C, k, k]
  std::optional<Tensor> bias;  // [K], contiguous
  int64_t scale, stride, padding;
  Activation activation;
  Tensor output;  // [B, K, output height, output width]

  SpdConvArguments(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& strided_bias,
                   int64_t scale, int64_t stride, int64_t padding,
                   const std::string& activation_name, bool channels_last)
      : x(x),
        weight(weight),
        bias(strided_bias),
        scale(scale),
        stride(stride),
        padding(padding),
        activation(parse_enum("activation", activation_name, kActivationNames)) {
    check_shapes();
    check_same_device_and_dtype("weight", weight, "x", x);
    if (bias) {
      check_same_device_and_dtype("bias", *bias, "x", x);
      bias = check_channel_vector("bias", *bias, x, weight.size(0));
    }
    const int64_t height = compute_output_size(x.size(2)), width = compute_output_size(x.size(3));
    int32_t dtype;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
    output = allocate_tensor(x, {x.size(0), weight.size(0), height, width}, dtype,
                             channels_last ? kChannelsLastDimOrder : kContiguousDimOrder);
  }

  template <class T>
  ConvParams<T> make_params() const {
    return {.input = make_4d_view(const_data_ptr<T>(x), x),
            .output = make_4d_view(mutable_data_ptr<T>(output), output),
            .weight = const_data_ptr<T>(weight),
            .bias = bias ? const_data_ptr<T>(*bias) : nullptr,
            .image_count = x.size(0),
            .kernel_size = weight.size(2),
            .scale = scale,
            .stride = stride,
            .padding = padding,
            .activation = activation};
  }

 private:
  static void check_option(const char* name, int64_t value, int64_t min_value) {
    if (value < min_value || value > kMaxConvOption)
      throw_invalid_argument(name, " must lie in [", min_value, ", ", kMaxConvOption, "], got ",
                             value);
  }

  void check_shapes() const {
    if (x.dim() != 4 || weight.dim() != 4)
      throw_invalid_argument("x and weight must have 4 dimensions, got ", format_shape(x), " and ",
                             format_shape(weight));
    check_option("scale", scale, /*min_value=*/1);
    check_option("stride", stride, /*min_value=*/1);
    check_option("padding", padding, /*min_value=*/0);
    const int64_t spd_channels = weight.size(1);
    if (spd_channels % square(scale) || spd_channels / square(scale) != x.size(1) ||
        weight.size(2) != weight.size(3) || weight.numel() == 0)
      throw_invalid_argument(
          "weight must be [K, scale * scale * C, k, k] and not empty, for scale ", scale,
          " and x of shape ", format_shape(x), ", got ", format_shape(weight));
  }

  int64_t compute_output_size(int64_t input_size) const {
    const int64_t kernel_size = weight.size(2);
    const int64_t min_input_size =
        std::max<int64_t>((kernel_size - 2 * padding - 1) * scale + 1, 1);
    if (input_size < min_input_size)
      throw_invalid_argument("x must have a height and width of at least ", min_input_size,
                             " for kernel size ", kernel_size, ", scale ", scale, " and padding ",
                             padding, ", got ", format_shape(x));
    return (ceil_div(input_size, scale) + 2 * padding - kernel_size) / stride + 1;
  }
};

}  // namespace focusops::ops
