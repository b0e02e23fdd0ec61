#include "ops/spd_conv.h"

#include "cuda/spd_conv/eligibility.h"
#include "ops/cuda/launch_context.h"
#include "ops/cuda/spd_conv.h"

namespace focusops::ops {
namespace {

// Calls `body(T{})`, where T is the storage type of `x`.
template <class Body>
void dispatch_conv_type(const Tensor& x, Body body) {
  const ScalarType dtype = x.scalar_type();
  if (dtype == ScalarType::Float) return body(float{});
  if (dtype == ScalarType::Half) return body(Half{});
  if (dtype == ScalarType::BFloat16) return body(BFloat16{});
  throw_invalid_argument("x must be float32, float16 or bfloat16, got ", dtype);
}

Tensor implicit_gemm(Tensor x, Tensor weight, std::optional<Tensor> bias, int64_t scale,
                     int64_t stride, int64_t padding, std::string activation, bool channels_last,
                     OptionalTensor running_mean, OptionalTensor running_var,
                     OptionalTensor norm_weight, OptionalTensor norm_bias, double eps) {
  const cuda::LaunchContext context = make_launch_context(x);
  const SpdConvArguments arguments(x, weight, bias, scale, stride, padding, activation,
                                   channels_last);
  const BatchNormArguments batch_norm(x, weight.size(0), running_mean, running_var, norm_weight,
                                      norm_bias, eps);
  dispatch_conv_type(x, [&]<class T>(T) {
    ConvParams<T> params = arguments.make_params<T>();
    params.batch_norm = batch_norm.make_params();
    cuda::spd_conv2d(params, make_4d_view(const_data_ptr<T>(weight), weight), context);
  });
  return arguments.output;
}

void conv_epilogue(Tensor x, OptionalTensor bias, std::string activation_name,
                   OptionalTensor running_mean, OptionalTensor running_var,
                   OptionalTensor norm_weight, OptionalTensor norm_bias, double eps) {
  const cuda::LaunchContext context = make_launch_context(x);
  const Activation activation = parse_enum("activation", activation_name, kActivationNames);
  if (x.dim() != 4 || !(x.is_contiguous() || is_dense_channels_last(x)))
    throw_invalid_argument("x must be 4D and contiguous or channels-last, got shape ",
                           format_shape(x), " and strides ", format_sizes(x.strides()));
  const int64_t channel_count = x.size(1), pixel_count = x.size(2) * x.size(3);
  if (bias) {
    bias = check_channel_vector("bias", *bias, x, channel_count);
    // Under autocast, the bias is still float32.
    if (bias->scalar_type() != x.scalar_type()) bias = torch::stable::to(*bias, x.scalar_type());
  }
  const BatchNormArguments batch_norm(x, channel_count, running_mean, running_var, norm_weight,
                                      norm_bias, eps);
  const bool is_channels_last = is_dense_channels_last(x);
  const int64_t channel_stride = is_channels_last ? 1 : pixel_count;
  dispatch_conv_type(x, [&]<class T>(T) {
    cuda::conv_epilogue<T>({.data = mutable_data_ptr<T>(x),
                            .row_count = x.size(0) * (is_channels_last ? pixel_count : 1),
                            .row_size = channel_count * channel_stride,
                            .channel_stride = channel_stride,
                            .bias = bias ? const_data_ptr<T>(*bias) : nullptr,
                            .batch_norm = batch_norm.make_params(),
                            .activation = activation},
                           context);
  });
}

}  // namespace

bool supports_implicit_gemm(int device, std::array<int64_t, 4> x_shape,
                            std::array<int64_t, 4> weight_shape, int64_t element_size,
                            int64_t scale, int64_t stride, int64_t padding) {
  const auto [image_count, channels, height, width] = x_shape;
  if (std::min({image_count, channels, height, width, scale, stride}) < 1 || padding < 0 ||
      std::max({scale, stride, padding}) > kMaxConvOption ||
      (element_size != 2 && element_size != 4) || !cuda::is_device_available(device))
    return false;
  const auto guard = make_device_guard(device);
  return cuda::supports_implicit_gemm(device, {.image_count = image_count,
                                               .channels = channels,
                                               .height = height,
                                               .width = width,
                                               .filter_count = weight_shape[0],
                                               .kernel_size = weight_shape[2],
                                               .scale = scale,
                                               .stride = stride,
                                               .padding = padding,
                                               .element_size = element_size});
}

STABLE_TORCH_LIBRARY_IMPL(focusops, FOCUSOPS_CUDA_KEY, library) {
  library.impl("implicit_gemm", TORCH_BOX(implicit_gemm));
  library.impl("conv_epilogue_", TORCH_BOX(conv_epilogue));
}

}  // namespace focusops::ops
