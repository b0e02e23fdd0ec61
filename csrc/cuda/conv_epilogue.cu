// Bias, BatchNorm and activation in one pass over the output of a cuDNN convolution. torch launches
// up to five kernels for them.
#include "cuda/launch.cuh"
#include "cuda/spd_conv/implicit_gemm_params.cuh"
#include "cuda/spd_conv/ptx.cuh"

namespace focusops::cuda {
namespace {

constexpr int kThreadsPerBlock = 256;
// About the number of threads that a large GPU keeps resident. Beyond it, a thread takes several
// rows, which amortizes the computation of its scales and shifts.
constexpr int64_t kTargetThreadCount = 1 << 18;

template <class T>
struct EpilogueKernelParams {
  EpilogueParams<T> epilogue;
  int64_t vectors_per_row, row_step;
};

// A thread processes the same `kWidth` columns, and so the same channels, in each of its rows.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreadsPerBlock)
    conv_epilogue_kernel(const __grid_constant__ EpilogueKernelParams<T> params) {
  struct alignas(kWidth * sizeof(T)) Vector {
    T elements[kWidth];
  };
  const EpilogueParams<T>& epilogue = params.epilogue;
  const int64_t first_row = grid_thread_rank() / params.vectors_per_row;
  const int64_t column = grid_thread_rank() - first_row * params.vectors_per_row;
  if (first_row >= params.row_step) return;

  ChannelAffine affines[kWidth], affine{};
  int64_t channel = column * kWidth / epilogue.channel_stride;
  int64_t pixel = column * kWidth - channel * epilogue.channel_stride;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (i == 0 || pixel == 0)
      affine = get_channel_affine(epilogue.bias, epilogue.batch_norm, channel);
    affines[i] = affine;
    if (++pixel < epilogue.channel_stride) continue;
    pixel = 0;
    ++channel;
  }
  for (int64_t row = first_row; row < epilogue.row_count; row += params.row_step) {
    Vector* const ptr = reinterpret_cast<Vector*>(epilogue.data + row * epilogue.row_size) + column;
    Vector vector = *ptr;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = fmaf(cvt_f32(vector.elements[i]), affines[i].scale, affines[i].shift);
      vector.elements[i] = cvt_rn_x2<T>(apply_activation(epilogue.activation, value), 0).first;
    }
    *ptr = vector;
  }
}

template <int kWidth, class T>
void launch_conv_epilogue_kernel(const EpilogueParams<T>& epilogue, const LaunchContext& context) {
  const int64_t vectors_per_row = epilogue.row_size / kWidth;
  const int64_t row_step =
      minimum(ceil_div(kTargetThreadCount, vectors_per_row), epilogue.row_count);
  launch_kernel(conv_epilogue_kernel<T, kWidth>,
                LaunchConfig{.block_count = ceil_div(row_step * vectors_per_row, kThreadsPerBlock),
                             .threads_per_block = kThreadsPerBlock},
                EpilogueKernelParams<T>{
                    .epilogue = epilogue, .vectors_per_row = vectors_per_row, .row_step = row_step},
                context);
}

}  // namespace

template <class T>
void conv_epilogue(const EpilogueParams<T>& epilogue, const LaunchContext& context) {
  if (epilogue.row_count == 0 || epilogue.row_size == 0) return;
  const bool is_aligned = epilogue.row_size % Vec128<T>::kSize == 0 &&
                          reinterpret_cast<uintptr_t>(epilogue.data) % sizeof(Vec128<T>) == 0;
  if (is_aligned) return launch_conv_epilogue_kernel<Vec128<T>::kSize>(epilogue, context);
  launch_conv_epilogue_kernel<1>(epilogue, context);
}

template void conv_epilogue(const EpilogueParams<float>&, const LaunchContext&);
template void conv_epilogue(const EpilogueParams<Half>&, const LaunchContext&);
template void conv_epilogue(const EpilogueParams<BFloat16>&, const LaunchContext&);

}  // namespace focusops::cuda
