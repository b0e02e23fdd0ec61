// The class scores of one anchor, as one thread reads them from a detector's raw output.
#pragma once

#include <cuda_runtime.h>

#include "common/postprocess.h"

namespace focusops::cuda {

// A launch bound for the kernels that use AnchorScores. Without one, ptxas spills the unrolled
// loads to reach a higher occupancy.
constexpr int kMinAnchorBlocksPerSm = 6;

template <class Storage, class T = ComputeType<Storage>>
class AnchorScores {
 public:
  struct BestClass {
    T score = kRemovedScore<T>;
    uint32_t label = 0;
  };

  __device__ AnchorScores(const PredictionView<Storage>& prediction, int64_t image, int64_t anchor)
      : class_scores_(prediction.get_class_scores(image, anchor)),
        stride_(prediction.channel_stride),
        objectness_(prediction.get_objectness(image, anchor)),
        class_count_(objectness_ == objectness_ ? uint32_t(prediction.class_count) : 0) {}

  // Is 0 if the objectness does not exceed the score threshold.
  __device__ uint32_t class_count() const { return class_count_; }

  __device__ T get_score(uint32_t label) const {
    return widen(class_scores_[label * stride_]) * objectness_;
  }

  // A tie goes to the lowest label.
  __device__ BestClass find_best_class() const {
    BestClass best;
#pragma unroll 16
    for (uint32_t label = 0; label < class_count_; ++label) {
      const T score = get_score(label);
      best.label = score > best.score ? label : best.label;
      best.score = maximum(score, best.score);
    }
    return best;
  }

 private:
  const Storage* class_scores_;
  int64_t stride_;
  T objectness_;
  uint32_t class_count_;
};

}  // namespace focusops::cuda
