#include "ops/nms.h"

#include "ops/cuda/launch_context.h"

namespace focusops::ops {
namespace {

// Equals `vector[:length]`, without the cost of the dispatcher.
Tensor get_prefix(const Tensor& vector, int64_t length) {
  const int64_t stride = 1;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(vector.get(), /*ndim=*/1, &length, &stride,
                                                        /*storage_offset=*/0, &handle));
  return Tensor(handle);
}

struct CudaBackend {
  template <class T>
  static NmsOutput run_single(NmsParams<T> params, const Tensor& input) {
    const cuda::LaunchContext context = make_launch_context(input);
    params.padded_count = params.max_detections();
    Tensor indices = allocate_tensor<int64_t>(input, {params.padded_count});
    Tensor scores = allocate_tensor<T>(input, {params.padded_count});
    const cuda::NmsStatus status = cuda::nms_and_wait(params, mutable_data_ptr<int64_t>(indices),
                                                      mutable_data_ptr<T>(scores), context);
    if (status.fractional_label_end)
      throw_invalid_argument("labels must be integers, but position ",
                             status.fractional_label_end - 1, " is not");
    return {get_prefix(indices, status.kept_count), get_prefix(scores, status.kept_count)};
  }

  template <class T>
  static NmsOutput run_batched(const NmsParams<T>& params, const Tensor& input) {
    const cuda::LaunchContext context = make_launch_context(input);
    Tensor indices =
        allocate_tensor<int64_t>(input, {params.batch.image_count, params.padded_count});
    Tensor scores = allocate_tensor<T>(input, {params.batch.image_count, params.padded_count});
    cuda::nms(params, cuda::CompactedRows{},
              {.indices = mutable_data_ptr<int64_t>(indices),
               .scores = mutable_data_ptr<T>(scores),
               .statuses = nullptr},
              context);
    return {std::move(indices), std::move(scores)};
  }
};

constexpr auto soft_nms = run_soft_nms<CudaBackend, /*kIsBatched=*/false>;
constexpr auto soft_nms_padded = run_soft_nms<CudaBackend, /*kIsBatched=*/true>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, FOCUSOPS_CUDA_KEY, library) {
  library.impl("soft_nms", TORCH_BOX(soft_nms));
  library.impl("soft_nms_padded", TORCH_BOX(soft_nms_padded));
}

}  // namespace focusops::ops
