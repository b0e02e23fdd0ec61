// The conditions under which the implicit GEMM can run. The launcher and Python both use them.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"

namespace focusops::cuda {

// The kernel traps if it was compiled for an older architecture, whichever GPU runs it.
constexpr int kMinImplicitGemmArchitecture = 80;

// The kernel's indices are ints, and its last tile runs past the end.
constexpr int64_t kMaxImplicitGemmIndex = 1 << 30;

// The kernel loads channels in vectors of this size.
constexpr int kVectorBytes = 16;

struct ConvShape {
  int64_t image_count, channels, height, width;  // of the input
  int64_t filter_count, kernel_size, scale, stride, padding;
  int64_t element_size;  // in bytes
};

// Returns the largest count that the kernel indexes, for any memory layout of the input and the
// weight. It is computed in double, so that no product can overflow.
inline double compute_max_index(const ConvShape& shape) {
  const auto count_outputs = [&](int64_t size) {
    return double(
        (ceil_div(size, shape.scale) + 2 * shape.padding - shape.kernel_size) / shape.stride + 1);
  };
  const double images = double(shape.image_count), taps = square(double(shape.kernel_size));
  const double vector_size = double(kVectorBytes / shape.element_size);
  const double padded_channels = square(double(shape.scale)) * double(shape.channels) + vector_size;
  const double spd_pixels = images * double(ceil_div(shape.height, shape.scale)) *
                            double(ceil_div(shape.width, shape.scale));

  const double input_elements =
      images * double(shape.channels) * double(shape.height) * double(shape.width);
  // Each row has up to two padding positions. See Note [Implicit GEMM].
  const double output_positions =
      images * count_outputs(shape.height) * (count_outputs(shape.width) + 2);
  const double filter_size = taps * padded_channels;
  const double repacked_input_vectors = spd_pixels * padded_channels / vector_size;
  const double repacked_weight_vectors = double(shape.filter_count) * filter_size / vector_size;
  return std::max({input_elements, output_positions, filter_size, repacked_input_vectors,
                   repacked_weight_vectors});
}

// Returns whether `spd_conv2d` can run `shape` on `device`, which it makes current.
inline bool supports_implicit_gemm(int device, const ConvShape& shape) {
  return compute_max_index(shape) <= kMaxImplicitGemmIndex &&
         get_compiled_architecture(device) >= kMinImplicitGemmArchitecture;
}

}  // namespace focusops::cuda
