#include "ops/cuda/launch_context.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <stdexcept>

namespace focusops::ops {

std::shared_ptr<void> make_device_guard(int device) {
  return std::make_shared<torch::stable::accelerator::DeviceGuard>(device);
}

// The symbol is resolved on first use, so that the same binary loads with a CPU-only torch.
void* get_current_stream(const torch::stable::Tensor& tensor) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* const symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("focusops needs a CUDA build of torch for GPU tensors");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(getter(tensor.get_device_index(), &stream));
  return stream;
}

}  // namespace focusops::ops
