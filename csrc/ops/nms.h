// The NMS ops, for a `Backend` with `run_single` and `run_batched`.
#pragma once

#include <optional>
#include <tuple>

#include "ops/candidates.h"
#include "ops/nms_options.h"

namespace focusops::ops {

// The indices and the decayed scores.
using NmsOutput = std::tuple<Tensor, Tensor>;

inline void check_max_detections(std::optional<int64_t> max_detections) {
  if (max_detections.value_or(0) < 0)
    throw_invalid_argument("max_detections must be at least 0, got ", *max_detections);
}

// Implements soft_nms_padded if `kIsBatched`, and soft_nms otherwise.
template <class Backend, bool kIsBatched>
NmsOutput run_soft_nms(Tensor boxes, Tensor scores, std::optional<Tensor> labels,
                       std::string metric, std::string method, double sigma, double iou_threshold,
                       double score_threshold, std::optional<int64_t> max_detections,
                       std::string box_format) {
  check_max_detections(max_detections);
  return dispatch_floating_type("boxes", boxes, [&]<class T>(T) {
    const BatchCandidates<T> batch = make_batch_candidates<T>(
        boxes, scores, labels, parse_enum("box_format", box_format, kBoxFormatNames), kIsBatched);
    const NmsParams<T> params{
        .batch = batch,
        .options = parse_nms_options<T>(metric, method, sigma, iou_threshold, score_threshold),
        .padded_count = max_detections.value_or(batch.first_image.count)};
    return kIsBatched ? Backend::run_batched(params, boxes) : Backend::run_single(params, boxes);
  });
}

}  // namespace focusops::ops
