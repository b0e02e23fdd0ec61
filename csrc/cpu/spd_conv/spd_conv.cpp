// Unlike the box kernels, this translation unit is compiled with FMA contraction.
#include "cpu/kernels.h"
#include "cpu/spd_conv/accuracy.h"
#include "cpu/spd_conv/direct.h"
#include "cpu/spd_conv/winograd.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// The accuracy check of one image takes about a microsecond or more.
constexpr int64_t kAccuracyChecksPerTask = 4;

void recompute_in_float64(ConvParams<float> params, int64_t image) {
  params.input.data += image * params.input.image_stride;
  params.output.data += image * params.output.image_stride;
  params.image_count = 1;
  MaxSumTracker unused_tracker(params.image_count);
  DirectConvolution(params, unused_tracker, Precision::float64).run();
}

// Each image is checked separately, so that its result does not depend on the rest of the batch.
void spd_conv(const ConvParams<float>& params) {
  MaxSumTracker tracker(params.image_count);
  if (uses_winograd(params)) {
    WinogradConvolution(params, tracker).run();
  } else {
    DirectConvolution(params, tracker, Precision::float32).run();
  }
  const auto is_accurate = allocate_uninitialized<bool>(params.image_count);
  parallel_for(params.image_count, kAccuracyChecksPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image)
      is_accurate[image] = meets_error_bound(params, image, tracker.get_max_sum(image));
  });
  for (int64_t image = 0; image < params.image_count; ++image) {
    if (is_accurate[image]) continue;
    check_interrupt();
    recompute_in_float64(params, image);
  }
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
