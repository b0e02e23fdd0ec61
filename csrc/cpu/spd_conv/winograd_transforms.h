// Winograd's F(4, 3): four outputs of a 3-tap filter from six multiplications. See Lavin and Gray,
// "Fast Algorithms for Convolutional Neural Networks", CVPR 2016, whose d, g and m are the inputs,
// the filter taps and their transformed products.
#pragma once

#include "cpu/simd.h"

namespace focusops::cpu::FOCUSOPS_ISA::winograd {

constexpr int kFilterSize = 3, kOutputTileSize = 4, kInputTileSize = 6;
constexpr int kTapCount = kFilterSize * kFilterSize, kPointCount = kInputTileSize * kInputTileSize;

// The interpolation points are 0, kA, -kA, kB, -kB and infinity. These values have a much smaller
// rounding error than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

template <size_t kSize>
using Row = std::array<FloatVector, kSize>;

struct InputTransform {
  FOCUSOPS_INLINE Row<kInputTileSize> operator()(const Row<kInputTileSize>& d) const {
    const FloatVector even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const FloatVector even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    return {kA2 * kB2 * d[0] + (d[4] - (kA2 + kB2) * d[2]),
            even_a + kA * odd_a,
            even_a - kA * odd_a,
            even_b + kB * odd_b,
            even_b - kB * odd_b,
            kA2 * kB2 * d[1] + (d[5] - (kA2 + kB2) * d[3])};
  }
};

struct FilterTransform {
  FOCUSOPS_INLINE Row<kInputTileSize> operator()(const Row<kFilterSize>& g) const {
    constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2)), kScaleB = 1 / (2 * kB2 * (kB2 - kA2));
    const FloatVector even_a = (g[0] + kA2 * g[2]) * kScaleA;
    const FloatVector even_b = (g[0] + kB2 * g[2]) * kScaleB;
    return {g[0] * (1 / (kA2 * kB2)),     even_a + kA * kScaleA * g[1],
            even_a - kA * kScaleA * g[1], even_b + kB * kScaleB * g[1],
            even_b - kB * kScaleB * g[1], g[2]};
  }
};

struct OutputTransform {
  FOCUSOPS_INLINE Row<kOutputTileSize> operator()(const Row<kInputTileSize>& m) const {
    const FloatVector even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const FloatVector even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
            kA * kA2 * odd_a + (kB * kB2 * odd_b + m[5])};
  }
};

// Applies `Transform` along both axes of the kSize x kSize values `read(y, x)`, and calls
// `write(y, x, value)` for each result.
template <int kSize, class Transform, class Read, class Write>
FOCUSOPS_INLINE void transform_2d(Read read, Write write) {
  using Result = decltype(Transform()(Row<kSize>()));
  constexpr int kResultSize = std::tuple_size_v<Result>;
  Result rows[kSize];
  unroll<kSize>([&](auto y) {
    Row<kSize> row;
    unroll<kSize>([&](auto x) { row[x] = read(y, x); });
    rows[y] = Transform()(row);
  });
  unroll<kResultSize>([&](auto x) {
    Row<kSize> column;
    unroll<kSize>([&](auto y) { column[y] = rows[y][x]; });
    const Result result = Transform()(column);
    unroll<kResultSize>([&](auto y) { write(y, x, result[y]); });
  });
}

// Returns the index of the GEMM for element (y, x) of a transformed tile.
constexpr int get_point_index(int y, int x) { return kInputTileSize * x + y; }

}  // namespace focusops::cpu::FOCUSOPS_ISA::winograd
