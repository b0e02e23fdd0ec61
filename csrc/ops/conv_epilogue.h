// Checks the bias and BatchNorm arguments that the convolution ops share.
#pragma once

#include <array>
#include <optional>

#include "common/batch_norm.h"
#include "ops/arguments.h"

namespace focusops::ops {

using OptionalTensor = std::optional<Tensor>;

// Returns `vector`, which must have an entry for each of `channel_count` channels, as contiguous.
inline Tensor check_channel_vector(const char* name, const Tensor& vector, const Tensor& x,
                                   int64_t channel_count) {
  check_same_device(name, vector, "x", x);
  if (vector.dim() != 1 || vector.size(0) != channel_count)
    throw_invalid_argument(name, " must be [", channel_count, "], got ", format_shape(vector));
  return vector.is_contiguous() ? vector : torch::stable::contiguous(vector);
}

// Owns the tensors that a BatchNormParams points to.
class BatchNormArguments {
 public:
  BatchNormArguments(const Tensor& x, int64_t channel_count, const OptionalTensor& running_mean,
                     const OptionalTensor& running_var, const OptionalTensor& norm_weight,
                     const OptionalTensor& norm_bias, double eps)
      : tensors_{running_mean, running_var, norm_weight, norm_bias}, eps_(float(eps)) {
    if (!running_mean && !running_var && !norm_weight && !norm_bias) return;
    if (!running_mean || !running_var)
      throw_invalid_argument("BatchNorm requires running_mean and running_var, got None for ",
                             running_mean ? "running_var" : "running_mean");
    constexpr const char* kNames[] = {"running_mean", "running_var", "norm_weight", "norm_bias"};
    const ScalarType dtype = x.scalar_type();
    bool has_input_dtype = true;
    for (size_t index = 0; index < tensors_.size(); ++index)
      if (OptionalTensor& tensor = tensors_[index]) {
        tensor = check_channel_vector(kNames[index], *tensor, x, channel_count);
        has_input_dtype &= tensor->scalar_type() == dtype;
      }
    is_float32_ = dtype == ScalarType::Float || !has_input_dtype;
    for (OptionalTensor& tensor : tensors_)
      if (is_float32_ && tensor && tensor->scalar_type() != ScalarType::Float)
        tensor = torch::stable::to(*tensor, ScalarType::Float);
  }

  BatchNormParams make_params() const {
    const auto get_data = [&](size_t index) -> const void* {
      return tensors_[index] ? tensors_[index]->const_data_ptr() : nullptr;
    };
    return {.running_mean = get_data(0),
            .running_var = get_data(1),
            .weight = get_data(2),
            .bias = get_data(3),
            .eps = eps_,
            .is_float32 = is_float32_};
  }

 private:
  std::array<OptionalTensor, 4> tensors_;
  float eps_;
  bool is_float32_ = true;
};

}  // namespace focusops::ops
