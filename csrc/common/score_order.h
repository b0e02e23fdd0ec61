// The order in which NMS selects candidates: by descending score, then by ascending input row.
#pragma once

#include "common/arithmetic.h"

namespace focusops {

// The score of a candidate that was selected or suppressed.
template <class T>
constexpr T kRemovedScore = -kInfinity<T>;

// `Scored` is any type with the members `score` and `row`.
template <class Scored>
FOCUSOPS_INLINE bool has_higher_priority(const Scored& a, const Scored& b) {
  return (a.score > b.score) | ((a.score == b.score) & (a.row < b.row));
}

// Inverts all but the sign bit of a positive float's `bits`. The function is its own inverse.
template <class Unsigned>
FOCUSOPS_INLINE Unsigned flip_if_positive(Unsigned bits) {
  return bits ^ ((bits >> (8 * sizeof bits - 1)) - 1) >> 1;
}

// Returns an integer that increases as `score` decreases. -0 and +0 have the same key.
template <class T>
FOCUSOPS_INLINE Bits<T> to_descending_key(T score) {
  return flip_if_positive(bit_cast<Bits<T>>(score + T(0)));
}

template <class T>
FOCUSOPS_INLINE T from_descending_key(Bits<T> key) {
  return bit_cast<T>(flip_if_positive(key));
}

}  // namespace focusops
