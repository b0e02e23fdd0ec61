// The exponential of a non-positive number. See Note [Bitwise reproducibility].
#pragma once

#include <numbers>

#include "common/arithmetic.h"

namespace focusops {
namespace detail {

template <int n>
constexpr double kFactorial = n * kFactorial<n - 1>;
template <>
inline constexpr double kFactorial<0> = 1;

// The polynomial is scaled by 2^-64 and the power of two by 2^64. Both then stay normal, so a
// subnormal result is rounded only once.
constexpr int kPrescaleBits = 64;
constexpr double kPrescale = 0x1p-64;

// `kExponent` must be a power of two.
template <int kExponent, class V>
FOCUSOPS_INLINE V power(V x) {
  if constexpr (kExponent == 1) {
    return x;
  } else {
    return square(power<kExponent / 2>(x));
  }
}

// Returns the sum of `kCount` Taylor terms from degree `kFirst`, divided by x^kFirst. Estrin's
// scheme keeps the dependency chain short.
template <int kFirst, int kCount, class V>
FOCUSOPS_INLINE V sum_taylor_terms(V x) {
  if constexpr (kCount == 1) {
    return splat<V>(LaneType<V>(kPrescale / kFactorial<kFirst>));
  } else {
    constexpr int kSplit = kCount > 8 ? 8 : kCount > 4 ? 4 : kCount > 2 ? 2 : 1;
    return sum_taylor_terms<kFirst, kSplit>(x) +
           power<kSplit>(x) * sum_taylor_terms<kFirst + kSplit, kCount - kSplit>(x);
  }
}

}  // namespace detail

// The result is within 3 ULP, exactly 1 for x = 0, and never above 1.
template <class V>
FOCUSOPS_INLINE V exp_nonpositive(V x) {
  using T = LaneType<V>;
  constexpr bool kIsFloat32 = sizeof(T) == 4;
  constexpr int kMantissaBits = kIsFloat32 ? 23 : 52;
  constexpr int kExponentBias = kIsFloat32 ? 127 : 1023;
  constexpr int kTermCount = kIsFloat32 ? 6 : 13;
  constexpr T kUnderflowBound = kIsFloat32 ? -110 : -750;
  // Adding this rounds to an integer and leaves the biased exponent in the low mantissa bits.
  constexpr T kRoundingOffset =
      T(kIsFloat32 ? 0x1.8p23 : 0x1.8p52) + kExponentBias + detail::kPrescaleBits;
  // Cody-Waite range reduction: exponent * kLn2High is exact.
  constexpr T kLn2High = T(kIsFloat32 ? 0x1.62e4p-1 : 0x1.62e42feep-1);
  constexpr T kLn2Low = T(kIsFloat32 ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33);

  x = clamp_min(x, kUnderflowBound);
  const V rounded = x * std::numbers::log2e_v<T> + kRoundingOffset;
  const V exponent = rounded - kRoundingOffset;
  const V remainder = (x - exponent * kLn2High) - exponent * kLn2Low;
  const V series =
      T(detail::kPrescale) + remainder * detail::sum_taylor_terms<1, kTermCount>(remainder);
  return series * bit_cast<V>(bit_cast<Bits<V>>(rounded) << kMantissaBits);
}

}  // namespace focusops
