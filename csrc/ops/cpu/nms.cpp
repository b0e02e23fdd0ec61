#include "ops/nms.h"

#include <torch/csrc/stable/library.h>

#include "cpu/buffer.h"
#include "cpu/dispatch.h"
#include "cpu/interrupt.h"
#include "cpu/parallel.h"
#include "ops/allocate.h"

namespace focusops::ops {
namespace {

template <class T>
void check_integer_labels(const ImageCandidates<T>& image) {
  if (!image.labels.is_floating()) return;
  cpu::for_each_index(0, image.count, [&](int64_t row) {
    if (image.has_fractional_label(row))
      throw_invalid_argument("labels must be integers, got ", image.labels.get_float(row),
                             " at position ", row);
  });
}

template <class T>
struct NmsResult {
  cpu::Buffer<cpu::ScoredIndex<T>> selected;  // [count], by descending score
  int64_t count;

  // `indices` and `scores` are [padded_count].
  void write_padded(int64_t* indices, T* scores, int64_t padded_count) const {
    cpu::write_indices_and_scores(selected.get(), count, indices, scores);
    cpu::fill_interruptibly(indices + count, padded_count - count, int64_t{-1});
    cpu::fill_interruptibly(scores + count, padded_count - count, T(0));
  }
};

template <class T>
NmsResult<T> suppress_image(const NmsParams<T>& params, int64_t image) {
  auto selected = cpu::allocate_uninitialized<cpu::ScoredIndex<T>>(params.max_detections());
  check_integer_labels(params.batch[image]);
  const int64_t count = cpu::get_box_kernels<T>().soft_nms(params.batch[image], params.options,
                                                           params.max_detections(), selected.get());
  return {.selected = std::move(selected), .count = count};
}

struct CpuBackend {
  template <class T>
  static NmsOutput run_single(const NmsParams<T>& params, const Tensor& like) {
    const NmsResult<T> result = suppress_image(params, /*image=*/0);
    Tensor indices = allocate_tensor<int64_t>(like, {result.count});
    Tensor scores = allocate_tensor<T>(like, {result.count});
    result.write_padded(mutable_data_ptr<int64_t>(indices), mutable_data_ptr<T>(scores),
                        result.count);
    return {std::move(indices), std::move(scores)};
  }

  template <class T>
  static NmsOutput run_batched(const NmsParams<T>& params, const Tensor& like) {
    const int64_t image_count = params.batch.image_count, padded_count = params.padded_count;
    Tensor indices = allocate_tensor<int64_t>(like, {image_count, padded_count});
    Tensor scores = allocate_tensor<T>(like, {image_count, padded_count});
    int64_t* const index_data = mutable_data_ptr<int64_t>(indices);
    T* const score_data = mutable_data_ptr<T>(scores);
    cpu::parallel_for_each(padded_count ? image_count : 0, [&](int64_t image) {
      const int64_t offset = image * padded_count;
      suppress_image(params, image)
          .write_padded(index_data + offset, score_data + offset, padded_count);
    });
    return {std::move(indices), std::move(scores)};
  }
};

constexpr auto soft_nms = run_soft_nms<CpuBackend, /*kIsBatched=*/false>;
constexpr auto soft_nms_padded = run_soft_nms<CpuBackend, /*kIsBatched=*/true>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(focusops, CPU, library) {
  library.impl("soft_nms", TORCH_BOX(soft_nms));
  library.impl("soft_nms_padded", TORCH_BOX(soft_nms_padded));
}

}  // namespace focusops::ops
