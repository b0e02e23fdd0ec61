// The output of the CPU NMS kernel.
#pragma once

#include "cpu/interrupt.h"

namespace focusops::cpu {

template <class T>
struct ScoredIndex {
  T score;  // after all decays
  uint32_t row;
};

template <class T>
void write_indices_and_scores(const ScoredIndex<T>* selected, int64_t count, int64_t* indices,
                              T* scores) {
  for_each_index(0, count, [&](int64_t rank) {
    indices[rank] = selected[rank].row;
    scores[rank] = selected[rank].score;
  });
}

}  // namespace focusops::cpu
