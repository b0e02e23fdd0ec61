#include "ops/spd_conv.h"

#include <torch/csrc/stable/library.h>

#include "cpu/buffer.h"
#include "cpu/dispatch.h"

namespace focusops::ops {
namespace {

Tensor spd_conv2d(Tensor x, Tensor weight, std::optional<Tensor> bias, int64_t scale,
                  int64_t stride, int64_t padding, std::string activation, bool channels_last,
                  OptionalTensor running_mean, OptionalTensor running_var,
                  OptionalTensor norm_weight, OptionalTensor norm_bias, double eps) {
  if (x.scalar_type() != ScalarType::Float)
    throw_invalid_argument("x must be float32, got ", x.scalar_type());
  SpdConvArguments arguments(x, weight, bias, scale, stride, padding, activation, channels_last);
  const int64_t filter_count = weight.size(0);
  const BatchNormArguments batch_norm(x, filter_count, running_mean, running_var, norm_weight,
                                      norm_bias, eps);
  if (!weight.is_contiguous() && !is_dense_channels_last(weight))
    arguments.weight = torch::stable::contiguous(weight);
  ConvParams<float> params = arguments.make_params<float>();
  params.is_weight_channels_last = !arguments.weight.is_contiguous();

  std::vector<float> scales, shifts;
  if (running_mean) {
    const BatchNormParams norm = batch_norm.make_params();
    scales.resize(filter_count);
    shifts.resize(filter_count);
    for (int64_t filter = 0; filter < filter_count; ++filter) {
      const ChannelAffine affine = get_channel_affine(params.bias, norm, filter);
      scales[filter] = affine.scale;
      shifts[filter] = affine.shift;
    }
    params.output_scale = scales.data();
    params.bias = shifts.data();
  }
  const Tensor& output = arguments.output;
  cpu::advise_huge_pages(output.mutable_data_ptr(), output.numel() * sizeof(float));
  if (output.numel()) cpu::get_kernel_table().spd_conv(params);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, CPU, library) {
  library.impl("spd_conv2d", TORCH_BOX(spd_conv2d));
}

}  // namespace focusops::ops
