// Note [Order-independent decay]
// Each decay multiplies a score by 2^-exponent. A candidate sums its exponents in fixed point, and
// its score is a non-increasing function of that sum and its initial score. So a score depends only
// on which neighbors were selected, not on their order or their grouping into rounds, and every
// NMS kernel returns bitwise the same result.
#pragma once

#include <cuda_runtime.h>

#include <numbers>

#include "common/nms.h"

namespace focusops::cuda {

// `Word` is unsigned long long, or unsigned if `T` is float and at most 4096 decays are added.
template <class T, class Word = unsigned long long>
struct alignas(2 * sizeof(Word)) DecayAccumulator {
  // The two parts of each exponent are summed separately, so that no sum overflows or carries.
  Word high_sum, low_sum;

  // Thread-safe. `similarity` must exceed `options.iou_threshold`.
  __device__ void add(T similarity, const NmsOptions<T>& options) {
    T exponent = kMaxExponent;
    if (options.method == NmsMethod::gaussian)
      exponent = square(similarity) * options.gaussian_rate * -std::numbers::log2e_v<T>;
    if (options.method == NmsMethod::linear) exponent = -log2(T(1) - clamp_max(similarity, 1));
    const auto fixed = uint64_t(clamp_max(exponent, kMaxExponent) * T(kOne));
    atomicAdd(&high_sum, Word(fixed >> kLowBits));
    atomicAdd(&low_sum, Word(fixed & ((uint64_t{1} << kLowBits) - 1)));
  }

  __device__ bool is_empty() const { return (high_sum | low_sum) == 0; }

  // Returns `initial_score` after all added decays, or kRemovedScore if nothing is left of it.
  __device__ T apply(T initial_score) const {
    if (high_sum >= kMaxExponent * (kOne >> kLowBits)) return kRemovedScore<T>;
    const uint64_t sum = (uint64_t{high_sum} << kLowBits) + low_sum;
    const uint64_t ceiling = (sum + kOne - 1) >> kFractionBits;
    const T remainder = T(Bits<T>((ceiling << kFractionBits) - sum)) / T(kOne);
    const T mantissa = clamp_max(evaluate_series(remainder, /*coefficient=*/0.5), 1);
    return ldexp(initial_score * mantissa, 1 - int(ceiling));
  }

 private:
  static constexpr bool kIsFloat = sizeof(T) == 4;
  static constexpr int kFractionBits = kIsFloat ? 31 : 52, kLowBits = kIsFloat ? 20 : 32;
  static constexpr uint64_t kOne = uint64_t{1} << kFractionBits;
  static constexpr int kMaxExponent = kIsFloat ? 300 : 2200;  // underflows every finite score
  static constexpr int kSeriesDegree = kIsFloat ? 9 : 17;

  // Returns `coefficient` * 2^x for x in [0, 1]. Every Taylor coefficient is positive, so the
  // rounded result is monotonic in x, which no library exponential guarantees.
  template <int kDegree = 0>
  __device__ static T evaluate_series(T x, double coefficient) {
    if constexpr (kDegree == kSeriesDegree) {
      return T(coefficient);
    } else {
      const double next_coefficient = coefficient * std::numbers::ln2 / (kDegree + 1);
      return fma(evaluate_series<kDegree + 1>(x, next_coefficient), x, T(coefficient));
    }
  }
};

}  // namespace focusops::cuda
