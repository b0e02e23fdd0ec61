// A kernel that reverses an array, with the injected fault that the command line names.
#include <cstdio>
#include <numeric>

#include "cuda/block_group.cuh"
#include "cuda/launch.cuh"
#include "cuda/memory.cuh"

using namespace focusops::cuda;

constexpr int kThreads = 64, kBlocks = 2, kCount = kThreads * kBlocks;

struct ReverseParams {
  std::string fault;
  int *values, *temp_values;  // [kCount]
  uint32_t* arrival_count;
};

__global__ void reverse_kernel(ReverseParams p) {
  BlockGroup group(kBlocks, blockIdx.x, p.arrival_count);
  const uint32_t index = group.thread_rank();
  int* const tile = &get_shared_storage<int>();
  tile[threadIdx.x + (p.fault == "shared overrun")] = p.values[index];
  if (p.fault != "no block barrier" && (p.fault != "divergent barrier" || threadIdx.x)) {
    __syncthreads();
  }
  p.temp_values[index + (p.fault == "global overrun")] = tile[kThreads - 1 - threadIdx.x];
  if (p.fault != "no group barrier") group.sync();
  p.values[index] = p.temp_values[(index + kThreads) % kCount];
}

int main(int, char** argv) {
  std::vector<int> values(kCount), temp_values(kCount);
  std::iota(values.rbegin(), values.rend(), 1);
  uint32_t arrival_count = 0;
  launch_kernel(reverse_kernel,
                {.block_count = kBlocks,
                 .threads_per_block = kThreads,
                 .shared_bytes = kThreads * sizeof(int),
                 .is_cooperative = true},
                ReverseParams{.fault = argv[1],
                              .values = values.data(),
                              .temp_values = temp_values.data(),
                              .arrival_count = &arrival_count},
                {});
  for (int index = 0; index < kCount; ++index) {
    if (values[index] != index + 1) {
      fputs("wrong result\n", stderr);
      return 1;
    }
  }
}
