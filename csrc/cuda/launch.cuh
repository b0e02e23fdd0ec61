// Device queries, launch configurations and checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include "cuda/kernels.h"

namespace focusops::cuda {

// True in the sm_90 device pass, and in host code.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
constexpr bool kCompilingForHopper = false;
#else
constexpr bool kCompilingForHopper = true;
#endif

// A kernel that needs more dynamic shared memory than this must opt in.
constexpr size_t kDefaultMaxSharedBytes = 48 << 10;
constexpr int64_t kMaxGridStrideBlocks = 1 << 20;

// Throws unless `status` is cudaSuccess. `operation` completes "CUDA failed while ...".
void check_cuda(cudaError_t status, const char* operation);

// Makes `device` current. An unconditional cudaSetDevice would replace a green context, or any
// other context that the caller made current, with the primary context.
inline cudaError_t select_device(int device) {
  int current_device;
  const cudaError_t status = cudaGetDevice(&current_device);
  return status != cudaSuccess || current_device == device ? status : cudaSetDevice(device);
}

inline int get_device_attribute(cudaDeviceAttr attribute, const LaunchContext& context) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, context.device),
             "querying a device attribute");
  return value;
}

// Returns whether the device runs the code that was compiled with `kCompilingForHopper`.
inline bool runs_hopper_code(const LaunchContext& context) {
  bool is_compiled = false;
  for (const int architecture : {__CUDA_ARCH_LIST__}) is_compiled |= architecture == 900;
  return is_compiled && get_device_attribute(cudaDevAttrComputeCapabilityMajor, context) == 9;
}

struct LaunchConfig {
  int64_t block_count;
  int threads_per_block;
  size_t shared_bytes = 0;
  bool is_cooperative = false;  // all blocks are resident at once, so they may wait for each other
};

// For a kernel that loops from `grid_thread_rank()` in steps of `grid_thread_count()`.
inline LaunchConfig make_grid_stride_config(int64_t item_count, int threads_per_block) {
  return {.block_count = minimum(ceil_div(item_count, threads_per_block), kMaxGridStrideBlocks),
          .threads_per_block = threads_per_block};
}

__device__ inline int64_t grid_thread_rank() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ inline int64_t grid_thread_count() { return int64_t{gridDim.x} * blockDim.x; }

// Returns how many blocks of `kernel` the device can run concurrently.
template <class Params>
int get_max_resident_blocks(void (*kernel)(Params), LaunchConfig config,
                            const LaunchContext& context) {
  int blocks_per_sm;
  check_cuda(select_device(context.device), "selecting the device");
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                 &blocks_per_sm, kernel, config.threads_per_block, config.shared_bytes),
             "loading a kernel");
  return get_device_attribute(cudaDevAttrMultiProcessorCount, context) * blocks_per_sm;
}

template <class Params>
void launch_kernel(void (*kernel)(Params), LaunchConfig config, Params params,
                   const LaunchContext& context) {
  if (config.block_count == 0) return;
  check_cuda(select_device(context.device), "selecting the device");
  if (config.shared_bytes > kDefaultMaxSharedBytes)
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    int(config.shared_bytes)),
               "reserving shared memory");
  void* arguments[] = {&params};
  const dim3 grid(unsigned(config.block_count)), block(config.threads_per_block);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  // Early CUDA 12 headers take `const Kernel*`, which cannot be deduced from a function pointer.
  using Kernel = void(Params);
  check_cuda(
      config.is_cooperative
          ? cudaLaunchCooperativeKernel<Kernel>(kernel, grid, block, arguments, config.shared_bytes,
                                                stream)
          : cudaLaunchKernel<Kernel>(kernel, grid, block, arguments, config.shared_bytes, stream),
      "launching a kernel");
}

}  // namespace focusops::cuda
