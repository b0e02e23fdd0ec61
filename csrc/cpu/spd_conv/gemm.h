// The matrix multiplication (GEMM) of the direct and Winograd convolutions.
#pragma once

#include "cpu/spd_conv/prefetch.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// The microkernel's kMicrokernelRows x kPanelVectors accumulators fill 3/4 of the registers.
constexpr int kMicrokernelRows = 6;
constexpr int kPanelVectors = kRegisterCount / 8;
constexpr int64_t kPanelWidth = kPanelVectors * kFloatLanes;
// The number of input floats per task, chosen so that they stay in the L2 cache.
constexpr int64_t kInputBlockFloats = 1 << 17;

// At most kPanelWidth consecutive filters, which one GEMM computes.
struct Panel {
  int64_t first_filter, filter_count;

  Panel(const ConvParams<float>& params, int64_t index)
      : first_filter(index * kPanelWidth),
        filter_count(minimum(kPanelWidth, params.output.channels - first_filter)) {}

  int64_t vector_count() const { return ceil_div(filter_count, kFloatLanes); }
};

// output[row][vector] = the sum over k of rows[row][row_offset + k] * weights[k][vector].
struct GemmArgs {
  const float* const* rows;  // [row_count]
  int64_t row_count, row_offset, depth;
  const FloatVector* weights;  // [depth, vector_count]
  int64_t vector_count;
  FloatVector* output;  // [row_count, vector_count]
  bool accumulate;      // adds to `output` instead of overwriting it
  // The offsets of a later GEMM's rows and output, to prefetch. 0 disables the prefetch.
  int64_t row_prefetch_offset = 0, output_prefetch_offset = 0;
};

template <int kRows, int kVectors>
void gemm_microkernel(const GemmArgs& args, int64_t first_row, PrefetchCursor weight_cursor,
                      PrefetchCursor queue_cursor) {
  FloatVector accumulators[kRows][kVectors];
  FloatVector* const output = args.output + first_row * kVectors;
  const float* rows[kRows];
  unroll<kRows>([&](auto row) {
    rows[row] = args.rows[first_row + row] + args.row_offset;
    unroll<kVectors>([&](auto vector) { accumulators[row][vector] = FloatVector{}; });
  });
  const FloatVector* weights = args.weights;
  const int64_t depth = args.depth;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    weight_cursor.prefetch_and_advance();
    queue_cursor.prefetch_and_advance();
    unroll<kRows>([&](auto row) {
      const FloatVector value = splat<FloatVector>(rows[row][k]);
      unroll<kVectors>([&](auto vector) {
        accumulators[row][vector] = multiply_add(value, weights[vector], accumulators[row][vector]);
      });
    });
    weights += kVectors;
  }
  if (args.accumulate)
    unroll<kRows * kVectors>(
        [&](auto index) { accumulators[index / kVectors][index % kVectors] += output[index]; });
  unroll<kRows * kVectors>(
      [&](auto index) { output[index] = accumulators[index / kVectors][index % kVectors]; });
}

// Also prefetches from `prefetcher`, and the next GEMM's weights, which follow `args.weights`.
inline void run_gemm(const GemmArgs& args, Prefetcher& prefetcher) {
  static constexpr auto kMicrokernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{gemm_microkernel<kIndex / kPanelVectors + 1, kIndex % kPanelVectors + 1>...};
  }(std::make_index_sequence<kMicrokernelRows * kPanelVectors>());

  // The rows are split evenly, because a microkernel with few rows is inefficient.
  const uint32_t block_count = uint32_t(ceil_div(args.row_count, kMicrokernelRows));
  const uint32_t min_block_rows = uint32_t(args.row_count) / block_count;
  const uint32_t remainder = uint32_t(args.row_count) % block_count;
  PrefetchCursor weight_cursor{
      .address = reinterpret_cast<uintptr_t>(args.weights + args.depth * args.vector_count),
      .bytes_per_step = ceil_div(args.vector_count * kVectorBytes, block_count)};
  uint32_t first_row = 0;
  for (uint32_t block = 0; block < block_count; ++block) {
    const uint32_t row_count = min_block_rows + (block < remainder);
    for (uint32_t row = first_row; args.row_prefetch_offset && row < first_row + row_count; ++row) {
      prefetch_range(args.rows[row] + args.row_offset, args.row_prefetch_offset, args.depth);
      prefetch_range(args.output + row * args.vector_count, args.output_prefetch_offset,
                     args.vector_count);
    }
    const auto microkernel = kMicrokernels[(row_count - 1) * kPanelVectors + args.vector_count - 1];
    microkernel(args, first_row, weight_cursor, prefetcher.take_cursor(args.depth));
    first_row += row_count;
    weight_cursor.address += weight_cursor.bytes_per_step * args.depth;
  }
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
