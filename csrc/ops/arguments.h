// Checks and accessors for tensor arguments. The checks protect direct torch.ops calls: the public
// Python functions validate their arguments first.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <string>

#include "common/errors.h"
#include "ops/parse_enum.h"

namespace focusops::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline std::string format_sizes(torch::headeronly::IntHeaderOnlyArrayRef sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::string format_shape(const Tensor& tensor) { return format_sizes(tensor.sizes()); }

inline std::string format_device(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return "device type " + std::to_string(int(tensor.device().type()));
}

inline void check_same_device(const char* name, const Tensor& tensor, const char* reference_name,
                              const Tensor& reference) {
  if (!(tensor.device() == reference.device()))
    throw_invalid_argument(name, " must be on the device of ", reference_name, " (",
                           format_device(reference), "), got ", format_device(tensor));
}

inline void check_same_device_and_dtype(const char* name, const Tensor& tensor,
                                        const char* reference_name, const Tensor& reference) {
  check_same_device(name, tensor, reference_name, reference);
  if (tensor.scalar_type() != reference.scalar_type())
    throw_invalid_argument(name, " must have the dtype of ", reference_name, " (",
                           reference.scalar_type(), "), got ", tensor.scalar_type());
}

// Calls `body(T{})`, where T is float or double, as the dtype of `tensor`.
template <class Body>
auto dispatch_floating_type(const char* name, const Tensor& tensor, Body body) {
  const ScalarType dtype = tensor.scalar_type();
  if (dtype == ScalarType::Float) return body(float{});
  if (dtype == ScalarType::Double) return body(double{});
  throw_invalid_argument(name, " must be float32 or float64, got ", dtype);
}

template <class T>
const T* const_data_ptr(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* mutable_data_ptr(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

}  // namespace focusops::ops
