// The direct convolution's GEMM with float64 accumulators. See Note [Accuracy check] in accuracy.h.
#pragma once

#include "cpu/interrupt.h"
#include "cpu/spd_conv/weights.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// One vector of filters, applied to a block of pixels.
struct Float64GemmArgs {
  const float* const* window_rows;  // [window_size, pixel_count], each with `row_size` values
  int64_t window_size, pixel_count, row_size;
  const FloatVector* weights;  // [window_size, row_size]
  FloatVector* output;         // [pixel_count]
  int64_t stride;              // between the vectors of `weights`, and of `output`
  // It is applied in float64, as the bias may cancel most of a sum.
  FilterAffine affine;
};

// Loads the low (`half` = 0) or high (1) lanes of `vector`.
FOCUSOPS_INLINE Vector<double> load_as_float64(const FloatVector& vector, int half) {
  const float* const src = reinterpret_cast<const float*>(&vector) + half * kLanes<double>;
  return __builtin_convertvector((load<float, kLanes<double>>(src)), Vector<double>);
}

inline void run_float64_gemm(const Float64GemmArgs& args) {
  constexpr int kRows = 4;
  InterruptPoller poller;
  for (int64_t first_pixel = 0; first_pixel < args.pixel_count; first_pixel += kRows) {
    // The last block repeats its last pixel.
    const auto get_pixel = [&](int row) {
      return minimum(first_pixel + row, args.pixel_count - 1);
    };
    Vector<double> sums[kRows][2] = {};
    const FloatVector* weights = args.weights;
    for (int64_t y = 0; y < args.window_size; ++y) {
      const float* rows[kRows];
      unroll<kRows>(
          [&](auto row) { rows[row] = args.window_rows[y * args.pixel_count + get_pixel(row)]; });
      for (int64_t k = 0; k < args.row_size; ++k) {
        const Vector<double> halves[] = {load_as_float64(weights[k * args.stride], 0),
                                         load_as_float64(weights[k * args.stride], 1)};
        unroll<kRows>([&](auto row) {
          const Vector<double> value = splat<Vector<double>>(rows[row][k]);
          unroll<2>([&](auto half) { sums[row][half] += value * halves[half]; });
        });
      }
      if (y + 1 < args.window_size) weights += args.row_size * args.stride;
    }
    unroll<kRows>([&](auto row) {
      float* const dst = reinterpret_cast<float*>(args.output + get_pixel(row) * args.stride);
      unroll<2>([&](auto half) {
        const Vector<double> result = sums[row][half] * load_as_float64(args.affine.scale, half) +
                                      load_as_float64(args.affine.bias, half);
        store(dst + half * kLanes<double>,
              __builtin_convertvector(result, Vector<float, kLanes<double>>));
      });
    });
    poller.add_work(args.window_size * args.row_size);
  }
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
