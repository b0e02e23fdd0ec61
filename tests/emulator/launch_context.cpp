// The emulator has one device and no streams.
#include "ops/cuda/launch_context.h"

namespace focusops::ops {

std::shared_ptr<void> make_device_guard(int) { return nullptr; }
void* get_current_stream(const torch::stable::Tensor&) { return nullptr; }

}  // namespace focusops::ops
