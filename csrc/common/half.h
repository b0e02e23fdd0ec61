// The 16-bit storage types, and conversion from any storage type to its compute type.
#pragma once

#include "common/vector_traits.h"

namespace focusops {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class Storage>
using ComputeType = std::conditional_t<std::is_same_v<Storage, double>, double, float>;

// Converts the 16-bit float in the low half of each lane of `bits` to float32. No intermediate
// value is subnormal, because subnormal operands stall some CPUs.
template <class Storage, class V>
FOCUSOPS_INLINE V widen_bits(Bits<V> bits) {
  if constexpr (std::is_same_v<Storage, BFloat16>) return bit_cast<V>(bits << 16);
  constexpr int kExponentMask = 0x7c00, kBiasDifference = (127 - 15) << 23;
  const Bits<V> exponent = bits & kExponentMask;
  const Bits<V> normal = ((bits & 0x7fff) << 13) + kBiasDifference;
  const V subnormal = bit_cast<V>(normal + (1 << 23)) - 0x1p-14f;
  const Bits<V> magnitude = exponent == 0               ? bit_cast<Bits<V>>(subnormal)
                            : exponent == kExponentMask ? normal + kBiasDifference
                                                        : normal;
  return bit_cast<V>(magnitude | (bits & 0x8000) << 16);
}

template <class Storage>
FOCUSOPS_INLINE ComputeType<Storage> widen(Storage x) {
  if constexpr (sizeof x == 2) {
    return widen_bits<Storage, float>(uint32_t(x));
  } else {
    return x;
  }
}

}  // namespace focusops
