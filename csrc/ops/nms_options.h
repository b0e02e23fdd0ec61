// Parses the NMS options, for both the torch ops and the NumPy fast path.
#pragma once

#include <algorithm>
#include <string>

#include "common/errors.h"
#include "common/nms.h"
#include "ops/parse_enum.h"

namespace focusops::ops {

template <class T>
NmsOptions<T> parse_nms_options(const std::string& metric_name, const std::string& method_name,
                                double sigma, double iou_threshold, double score_threshold) {
  const Metric metric = parse_enum("metric", metric_name, kMetricNames);
  const NmsMethod method = parse_enum("method", method_name, kNmsMethodNames);
  if (!(sigma > 0)) throw_invalid_argument("sigma must be positive, got ", sigma);
  if (!(iou_threshold >= 0 && iou_threshold <= 1))
    throw_invalid_argument("iou_threshold must lie in [0, 1], got ", iou_threshold);
  if (!(score_threshold >= (method == NmsMethod::hard ? -kInfinity<double> : 0)))
    throw_invalid_argument(
        "score_threshold must be a number, and at least 0 for soft methods, got ", score_threshold);
  return {.metric = metric,
          .method = method,
          .gaussian_rate = -T(std::min<double>(1 / sigma, kMaxFinite<T>)),
          .iou_threshold = T(iou_threshold),
          .score_threshold = T(score_threshold)};
}

}  // namespace focusops::ops
