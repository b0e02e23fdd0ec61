// Arithmetic for terms that tolerate an error of a few ULP. In float32, a GPU uses deterministic
// hardware approximations. For the CPU, see Note [Bitwise reproducibility].
#pragma once

#include <cmath>

#include "common/exp.h"

namespace focusops {

// `denominator` must be a normal number.
template <class V>
FOCUSOPS_INLINE V fast_divide(V numerator, V denominator) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(denominator));
    return numerator * denominator;
  }
#endif
  return numerator / denominator;
}

// Returns 0 for 0 / 0. `denominator` must be non-negative, and zero only if `numerator` is zero.
template <class V>
FOCUSOPS_INLINE V fast_safe_divide(V numerator, V denominator) {
  return fast_divide(numerator, clamp_min(denominator, kMinNormal<LaneType<V>>));
}

// Like `fast_safe_divide`, but exact if the quotient is representable, such as 1 or 1/2.
template <class V>
FOCUSOPS_INLINE V safe_divide(V numerator, V denominator) {
  denominator = clamp_min(denominator, kMinNormal<LaneType<V>>);
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    const float reciprocal = fast_divide(1.0f, denominator), estimate = numerator * reciprocal;
    return fmaf(fmaf(-denominator, estimate, numerator), reciprocal, estimate);  // one Newton step
  }
#endif
  return numerator / denominator;
}

FOCUSOPS_INLINE float fast_rsqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// `x` must be at most 0.
template <class V>
FOCUSOPS_INLINE V fast_exp(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * std::numbers::log2e_v<float>));
    return x;
  }
#endif
  return exp_nonpositive(x);
}

// Returns 1 - exp(x) for `x` in [-2, 0]. In float32 a CPU uses a Chebyshev fit, which is within
// 3e-7 and costs half as much as exp.
template <class V>
FOCUSOPS_INLINE V one_minus_exp(V x) {
#ifndef __CUDA_ARCH__
  if constexpr (sizeof(LaneType<V>) == 4) {
    const V x_squared = x * x;
    const V low_terms =
        (-0.499999364f * x - 1.0f) + x_squared * (-0.0416392819f * x - 0.166659933f);
    const V high_terms = (-1.32712135e-3f * x - 8.27802891e-3f) +
                         x_squared * (-1.04743493e-05f * x - 1.58839839e-4f);
    return (low_terms + square(x_squared) * high_terms) * x;
  }
#endif
  return LaneType<V>(1) - fast_exp(x);
}

}  // namespace focusops
