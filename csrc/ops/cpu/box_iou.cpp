#include "ops/box_iou.h"

#include <torch/csrc/stable/library.h>

#include "cpu/buffer.h"
#include "cpu/dispatch.h"

namespace focusops::ops {
namespace {

struct CpuBackend {
  template <class T>
  static void run_forward(const BoxIouParams<T>& params, PairMatrixView<T> output,
                          const Tensor& output_tensor) {
    cpu::advise_huge_pages(output.data, output_tensor.numel() * sizeof(T));
    cpu::get_box_kernels<T>().box_iou_forward(params, output);
  }

  template <class T>
  static void run_backward(const BoxIouParams<T>& params, PairMatrixView<const T> grad_output,
                           const Tensor& /*like*/) {
    cpu::get_box_kernels<T>().box_iou_backward(params, grad_output);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, CPU, library) {
  library.impl("compare_boxes", TORCH_BOX(compare_boxes<CpuBackend>));
  library.impl("compare_boxes_backward", TORCH_BOX(compare_boxes_backward<CpuBackend>));
}

}  // namespace focusops::ops
