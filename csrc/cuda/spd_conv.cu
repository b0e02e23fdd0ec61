// spd_conv2d as an implicit GEMM on tensor cores. See Note [Implicit GEMM].
#include <algorithm>

#include "common/errors.h"
#include "cuda/spd_conv/accumulator.cuh"
#include "cuda/spd_conv/eligibility.h"
#include "cuda/spd_conv/repack.cuh"

namespace focusops::cuda {
namespace {

// Every GPU from sm_80 on allows a block at least this much shared memory.
constexpr size_t kPortableSharedBytes = 99 << 10;
// A large tile has an SM to itself, so nothing overlaps its prologue and epilogue. A shorter
// reduction does not amortize them.
constexpr int64_t kMinLargeTileFilterSize = 256;
// The small tile loads more data per MMA.
constexpr double kSmallTileCostFactor = 1.3;

template <class T, class Tile>
struct SharedStorage {
  Stage<T, Tile> stages[Tile::kStages];
  int64_t output_offsets[Tile::kPositions];  // -1 for a position without an output
};

// The work of one warp, which is a producer (it loads stages), a consumer (it multiplies), or both.
template <bool kIsProducer, bool kIsConsumer, class T, class Tile>
__device__ void run_mainloop(const ImplicitGemmParams<T>& gemm, SharedStorage<T, Tile>& storage) {
  // Blocks with the same N tile are adjacent, so that all but one read the input from L2.
  const auto [n_tile, m_tile] = gemm.m_tile_count.divmod(blockIdx.x);
  const int first_position = n_tile * Tile::kOutputs, first_filter = m_tile * Tile::kFilters;
  const int step_count = int(ceil_div(gemm.gemm_k, kVectorsPerStep * Vec128<T>::kSize));
  const auto get_stage = [&](uint32_t step) -> auto& {
    return storage.stages[step % Tile::kStages];
  };

  Loader<T, Tile> loader(gemm, first_filter);
  const auto load_step = [&](int step) {
    if (step < step_count) loader.load_stage(step, get_stage(step));
    cp_async_commit_group();
  };
  if constexpr (kIsProducer) {
    loader.set_tile_origin(first_position);
#pragma unroll 1
    for (int step = 0; step < Tile::kStages - 1; ++step) load_step(step);
  }
  if constexpr (kIsConsumer) {
    for (int index = threadIdx.x; index < Tile::kPositions; index += Tile::kConsumerThreads) {
      const auto [image, y, x] = gemm.decode_position(first_position + index);
      const bool is_valid =
          index < Tile::kOutputs && image < gemm.conv.image_count && x < gemm.conv.output.width;
      storage.output_offsets[index] = is_valid ? gemm.conv.output.get_offset(image, y, x) : -1;
    }
  }

  Accumulator<T, Tile> accumulator;
#pragma unroll 1
  for (int step = 0; step < step_count; ++step) {
    if constexpr (kIsProducer) {
      cp_async_wait_group<Tile::kStages - 2>();
      loader.round_inputs_to_tf32(get_stage(step));
      fence_async_proxy();
    }
    barrier_sync();
    if constexpr (kIsConsumer) accumulator.mma(get_stage(step));
    if constexpr (kIsProducer) load_step(step + Tile::kStages - 1);
    if constexpr (kIsConsumer) accumulator.wait();
  }
  if constexpr (kIsConsumer)
    accumulator.run_epilogue(gemm.conv, first_filter, storage.output_offsets);
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm)
    implicit_gemm_kernel(const __grid_constant__ ImplicitGemmParams<T> gemm) {
  auto& storage = get_shared_storage<SharedStorage<T, Tile>>();
  if constexpr (Tile::kThreads == Tile::kConsumerThreads) {
    run_mainloop</*kIsProducer=*/true, /*kIsConsumer=*/true>(gemm, storage);
  } else if constexpr (!kCompilingForHopper) {
    __trap();
    // The shuffle tells the compiler that the branch is warp-uniform.
  } else if (__shfl_sync(kFullMask, threadIdx.x, 0) < Tile::kConsumerThreads) {
    run_mainloop</*kIsProducer=*/false, /*kIsConsumer=*/true>(gemm, storage);
  } else {
    run_mainloop</*kIsProducer=*/true, /*kIsConsumer=*/false>(gemm, storage);
  }
}

template <class Tile, class T>
int64_t count_blocks(const ConvParams<T>& params) {
  return ceil_div(ImplicitGemmParams<T>::count_positions(params, Tile::kTaps), Tile::kOutputs) *
         ceil_div(params.output.channels, Tile::kFilters);
}

template <class Tile, class T>
void launch_implicit_gemm(const ConvParams<T>& params, const LaunchContext& context) {
  launch_kernel(
      implicit_gemm_kernel<T, Tile>,
      LaunchConfig{.block_count = count_blocks<Tile>(params),
                   .threads_per_block = Tile::kThreads,
                   .shared_bytes = sizeof(SharedStorage<T, Tile>)},
      ImplicitGemmParams<T>(params, Tile::kTaps, ceil_div(params.output.channels, Tile::kFilters)),
      context);
}

// Launches the tile configuration with the lowest estimated time.
template <int kTaps, class T>
void dispatch_tile(const ConvParams<T>& params, const LaunchContext& context) {
  constexpr int kExtraStages = kTaps == 1;  // a stage is smaller with one tap
  // Filters, positions, taps, stages, blocks per SM, and warp specialization.
  using SmallTile = TileConfig<64, 128, kTaps, 3 + kExtraStages, 3, false>;
  using WideTile = TileConfig<128, 256, kTaps, 4 + 2 * kExtraStages, 1, true>;
  using TallTile = TileConfig<192, 128, kTaps, 4 + 2 * kExtraStages, 1, true>;
  static_assert(sizeof(SharedStorage<T, SmallTile>) <= kPortableSharedBytes);

  // The large tiles require Hopper's shared memory.
  if (!runs_hopper_code(context) ||
      square(params.window_size()) * params.input.channels < kMinLargeTileFilterSize)
    return launch_implicit_gemm<SmallTile>(params, context);
  const int sm_count = get_device_attribute(cudaDevAttrMultiProcessorCount, context);
  const auto estimate_cost = [&]<class Tile>(Tile) {
    return double(ceil_div(count_blocks<Tile>(params), sm_count)) * Tile::kFilters *
           Tile::kPositions;
  };
  const double wide_cost = estimate_cost(WideTile{}), tall_cost = estimate_cost(TallTile{});
  if (kSmallTileCostFactor * estimate_cost(SmallTile{}) < std::min(wide_cost, tall_cost))
    return launch_implicit_gemm<SmallTile>(params, context);
  if (wide_cost <= tall_cost) return launch_implicit_gemm<WideTile>(params, context);
  launch_implicit_gemm<TallTile>(params, context);
}

template <class T>
void check_eligibility(const ConvParams<T>& params, const LaunchContext& context) {
  const ConvShape shape{.image_count = params.image_count,
                        .channels = params.input.channels,
                        .height = params.input.height,
                        .width = params.input.width,
                        .filter_count = params.output.channels,
                        .kernel_size = params.kernel_size,
                        .scale = params.scale,
                        .stride = params.stride,
                        .padding = params.padding,
                        .element_size = sizeof(T)};
  if (supports_implicit_gemm(context.device, shape)) return;
  if (compute_max_index(shape) > kMaxImplicitGemmIndex)
    throw_invalid_argument("implicit_gemm supports at most ", kMaxImplicitGemmIndex,
                           " input elements, output pixels or weights, got ",
                           compute_max_index(shape));
  const int architecture = get_compiled_architecture(context.device);
  throw_invalid_argument("implicit_gemm requires code for sm_", kMinImplicitGemmArchitecture,
                         " or later, but device ", context.device,
                         architecture ? " runs code for sm_" + std::to_string(architecture)
                                      : " can load no code of this build");
}

}  // namespace

template <class T>
void spd_conv2d(ConvParams<T> params, const Tensor4dView<const T>& weight,
                const LaunchContext& context) {
  check_eligibility(params, context);
  if (!is_contiguous_nhwc(weight))
    params.weight = repack(weight, params.output.channels, /*scale=*/1, context).data;
  if (!is_vector_aligned(params.input)) {
    // If the channels do not fill whole vectors, applying space-to-depth first reduces the padding.
    const int64_t scale = params.input.channels % Vec128<T>::kSize ? params.scale : 1;
    params.input = repack(params.input, params.image_count, scale, context);
    params.scale /= scale;
  }
  if (params.kernel_size == 3 && params.stride == 1)
    return dispatch_tile</*kTaps=*/3>(params, context);
  dispatch_tile</*kTaps=*/1>(params, context);
}

#define FOCUSOPS_INSTANTIATE(T) \
  template void spd_conv2d(ConvParams<T>, const Tensor4dView<const T>&, const LaunchContext&);
FOCUSOPS_INSTANTIATE(float)
FOCUSOPS_INSTANTIATE(Half)
FOCUSOPS_INSTANTIATE(BFloat16)

}  // namespace focusops::cuda
