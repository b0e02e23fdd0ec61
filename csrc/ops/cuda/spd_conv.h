// The query by which Python chooses between the implicit_gemm op and cuDNN.
#pragma once

#include <array>
#include <cstdint>

namespace focusops::ops {

// Returns whether implicit_gemm can run these arguments on `device`. It returns false, and does not
// throw, if the driver is too old, if the binary has no suitable code for the GPU, or if the input
// is empty or too large. `element_size` is in bytes.
bool supports_implicit_gemm(int device, std::array<int64_t, 4> x_shape,
                            std::array<int64_t, 4> weight_shape, int64_t element_size,
                            int64_t scale, int64_t stride, int64_t padding);

}  // namespace focusops::ops
