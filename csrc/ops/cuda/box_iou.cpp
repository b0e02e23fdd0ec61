#include "ops/box_iou.h"

#include "ops/cuda/launch_context.h"

namespace focusops::ops {
namespace {

struct CudaBackend {
  template <class T>
  static void run_forward(const BoxIouParams<T>& params, PairMatrixView<T> output,
                          const Tensor& result) {
    cuda::box_iou_forward(params, output, make_launch_context(result));
  }

  template <class T>
  static void run_backward(const BoxIouParams<T>& params, PairMatrixView<const T> grad_output,
                           const Tensor& input) {
    cuda::box_iou_backward(params, grad_output, make_launch_context(input));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, FOCUSOPS_CUDA_KEY, library) {
  library.impl("compare_boxes", TORCH_BOX(compare_boxes<CudaBackend>));
  library.impl("compare_boxes_backward", TORCH_BOX(compare_boxes_backward<CudaBackend>));
}

}  // namespace focusops::ops
