// Builds a cuda::LaunchContext from torch's current stream and caching allocator.
#pragma once

#include <torch/csrc/stable/library.h>

#include "cuda/kernels.h"
#include "ops/allocate.h"

// The test emulator registers the same kernels for CPU tensors.
#ifndef FOCUSOPS_CUDA_KEY
#define FOCUSOPS_CUDA_KEY CUDA
#endif

namespace focusops::ops {

// Makes `device` current until the result is destroyed.
std::shared_ptr<void> make_device_guard(int device);
void* get_current_stream(const torch::stable::Tensor&);

// Buffers are freed with the context, possibly while its kernels still run. That is safe because
// torch's allocator reuses them only for later work on the same stream.
inline cuda::LaunchContext make_launch_context(const torch::stable::Tensor& input) {
  auto allocate_bytes = [input, guard = make_device_guard(input.get_device_index()),
                         buffers =
                             std::vector<torch::stable::Tensor>()](size_t byte_count) mutable {
    return buffers.emplace_back(allocate_tensor<uint8_t>(input, {int64_t(byte_count)}))
        .mutable_data_ptr();
  };
  return {.device = input.get_device_index(),
          .stream = get_current_stream(input),
          .allocate_bytes = std::move(allocate_bytes)};
}

}  // namespace focusops::ops
