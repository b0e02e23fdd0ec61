// Allocates tensors with torch's allocator, without the dispatcher's lookup of an op by name.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <vector>

#include "ops/allocation_errors.h"

namespace focusops::ops {

template <class T>
int32_t get_dtype_code() {
  if constexpr (std::is_same_v<T, float>) {
    return aoti_torch_dtype_float32();
  } else if constexpr (std::is_same_v<T, double>) {
    return aoti_torch_dtype_float64();
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return aoti_torch_dtype_int64();
  } else {
    static_assert(std::is_same_v<T, uint8_t>);
    return aoti_torch_dtype_uint8();
  }
}

// Returns an uninitialized, dense tensor on the device of `like`. `dim_order` lists the dimensions
// from innermost to outermost. If it is empty, the tensor is contiguous.
inline torch::stable::Tensor allocate_tensor(const torch::stable::Tensor& like,
                                             const std::vector<int64_t>& sizes, int32_t dtype,
                                             const std::vector<size_t>& dim_order = {}) {
  std::vector<int64_t> strides(sizes.size());
  uint64_t stride = 1;  // may wrap around for sizes that torch then rejects
  for (size_t index = 0; index < sizes.size(); ++index) {
    const size_t dim = dim_order.empty() ? sizes.size() - 1 - index : dim_order[index];
    strides[dim] = int64_t(stride);
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(int64_t(sizes.size()), sizes.data(), strides.data(), dtype,
                               device_type, like.get_device_index(), &handle) != TORCH_SUCCESS)
    throw_allocation_error(sizes, int64_t(aoti_torch_dtype_element_size(dtype)));
  return torch::stable::Tensor(handle);
}

template <class T>
torch::stable::Tensor allocate_tensor(const torch::stable::Tensor& like,
                                      const std::vector<int64_t>& sizes) {
  return allocate_tensor(like, sizes, get_dtype_code<T>());
}

}  // namespace focusops::ops
