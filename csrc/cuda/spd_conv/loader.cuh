// Copies one pipeline stage of a block's input and filter tiles to shared memory.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/spd_conv/implicit_gemm_params.cuh"
#include "cuda/spd_conv/wgmma.cuh"

namespace focusops::cuda {

template <class T, class Tile>
struct Stage {
  SwizzledRows<Vec128<T>, Tile::kPositions + 8> inputs;  // the last taps read past kPositions
  SwizzledRows<Vec128<T>, Tile::kFilters> filters[Tile::kTaps];
};

// A thread copies the same vector of every kRowsPerPass-th row.
template <class T, class Tile>
class Loader {
 public:
  __device__ Loader(const ImplicitGemmParams<T>& gemm, int first_filter)
      : gemm_(gemm), first_filter_(first_filter) {}

  __device__ void set_tile_origin(int first_position) {
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      const int position = first_position + get_row(pass);
      const auto [image, y, x] = gemm_.decode_position(position);
      WindowOrigin& origin = origins_[pass];
      origin.y = int(gemm_.conv.window_start(y));
      origin.x = int(gemm_.conv.window_start(x));
      origin.input_offset = gemm_.conv.input.get_offset(image, origin.y, origin.x);
      // An out-of-range row makes `load_stage` write zeros.
      if (position >= gemm_.position_count) origin.y = int(gemm_.conv.input.height);
      optimization_barrier(origin.y);
      optimization_barrier(origin.x);
      optimization_barrier(origin.input_offset);
    }
  }

  __device__ void load_stage(int step, Stage<T, Tile>& stage) const {
    const Tensor4dView<const T>& input = gemm_.conv.input;
    const int k = (step * kVectorsPerStep + get_vector_index()) * Vec128<T>::kSize;
    const auto offset = gemm_.decode_k(k);
    const bool is_k_valid = k < gemm_.gemm_k;
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      const WindowOrigin& origin = origins_[pass];
      cp_async_16(&stage.inputs.at(get_row(pass), get_vector_index()),
                  input.data + (origin.input_offset + offset.input_offset),
                  is_k_valid && uint32_t(origin.y + offset.y) < uint32_t(input.height) &&
                      uint32_t(origin.x + offset.x) < uint32_t(input.width));
    }
#pragma unroll
    for (int pass = 0; pass < Tile::kFilters / kRowsPerPass; ++pass) {
      // A lane accumulates rows r and r + 8. This permutation makes them adjacent filters.
      const int row = get_row(pass),
                filter = first_filter_ + row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
      const T* const weights = gemm_.conv.weight + int64_t{filter} * gemm_.filter_size;
#pragma unroll
      for (int tap = 0; tap < Tile::kTaps; ++tap)
        cp_async_16(&stage.filters[tap].at(row, get_vector_index()),
                    weights + (tap * gemm_.spd_channel_count + offset.filter_offset),
                    is_k_valid && filter < int(gemm_.conv.output.channels));
    }
  }

  // Tensor cores truncate float32 instead of rounding it. This thread's copies must be complete.
  __device__ void round_inputs_to_tf32(Stage<T, Tile>& stage) const {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int pass = 0; pass < kPassCount; ++pass) {
        Vec128<T> vector = stage.inputs.at(get_row(pass), get_vector_index());
        for (float& x : vector.elements) x = bit_cast<float>(cvt_rna_tf32(bit_cast<uint32_t>(x)));
        stage.inputs.at(get_row(pass), get_vector_index()) = vector;
      }
    }
  }

 private:
  static constexpr int kRowsPerPass = Tile::kProducerThreads / kVectorsPerStep;
  static constexpr int kPassCount = Tile::kPositions / kRowsPerPass;

  // The top-left input pixel of a position's window.
  struct WindowOrigin {
    int y, x;
    int64_t input_offset;
  };

  __device__ static int get_row(int pass) {
    return pass * kRowsPerPass + threadIdx.x % Tile::kProducerThreads / kVectorsPerStep;
  }
  __device__ static int get_vector_index() { return threadIdx.x % kVectorsPerStep; }

  const ImplicitGemmParams<T>& gemm_;
  WindowOrigin origins_[kPassCount];
  int first_filter_;
};

}  // namespace focusops::cuda
