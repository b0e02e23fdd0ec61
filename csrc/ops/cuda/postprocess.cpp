#include "ops/postprocess.h"

#include "ops/cuda/launch_context.h"

namespace focusops::ops {
namespace {

struct CudaBackend {
  template <class Storage, class Allocate>
  static void run(const PredictionView<Storage>& prediction, std::optional<int64_t> max_detections,
                  const Tensor& input, Allocate allocate) {
    cuda::postprocess(prediction, max_detections, allocate, make_launch_context(input));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, FOCUSOPS_CUDA_KEY, library) {
  library.impl("postprocess", TORCH_BOX(postprocess<CudaBackend>));
}

}  // namespace focusops::ops
