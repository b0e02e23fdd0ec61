// CUDA error reporting, device queries, and small copies between the host and the device.
#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "cuda/launch.cuh"

namespace focusops::cuda {
namespace {

constexpr int kWordsPerUpload = 256;

struct UploadParams {
  uint32_t* dst;  // [count]
  uint32_t count, words[kWordsPerUpload];
};

__global__ void upload_words_kernel(const __grid_constant__ UploadParams p) {
  if (threadIdx.x < p.count) p.dst[threadIdx.x] = p.words[threadIdx.x];
}

std::string get_error_hint(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion)
    return " focusops was built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
           std::to_string(CUDART_VERSION % 1000 / 10) +
           ". Install an NVIDIA driver that supports it, or reinstall focusops with CUDACXX set "
           "to an nvcc that your driver supports.";
  if (status == cudaErrorNoKernelImageForDevice)
    return " Reinstall focusops with CUDAARCHS=native on the machine that has this GPU.";
  return "";
}

}  // namespace

void check_cuda(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + operation + ": " +
                           cudaGetErrorString(status) + "." + get_error_hint(status));
}

std::vector<std::string> get_device_names() {
  int device_count = 0;
  const cudaError_t status = cudaGetDeviceCount(&device_count);
  if (status == cudaErrorNoDevice) return {};
  check_cuda(status, "enumerating devices");
  std::vector<std::string> names;
  for (int device = 0; device < device_count; ++device) {
    cudaDeviceProp properties;
    check_cuda(cudaGetDeviceProperties(&properties, device), "querying device properties");
    names.push_back(std::string(properties.name) + " (sm_" +
                    std::to_string(properties.major * 10 + properties.minor) + ")");
  }
  return names;
}

bool is_device_available(int device) {
  int device_count = 0;
  return cudaGetDeviceCount(&device_count) == cudaSuccess && device >= 0 && device < device_count;
}

int get_compiled_architecture(int device) {
  static std::mutex mutex;
  static std::unordered_map<int, int> architectures;
  const std::lock_guard lock(mutex);
  if (architectures.contains(device)) return architectures[device];
  // All kernels are built for the same architectures, so any of them gives the answer. A failure
  // is not cached, because it can be temporary.
  cudaFuncAttributes attributes;
  if (select_device(device) != cudaSuccess ||
      cudaFuncGetAttributes(&attributes, upload_words_kernel) != cudaSuccess)
    return 0;
  architectures[device] = attributes.ptxVersion;
  return attributes.ptxVersion;
}

const uint32_t* upload_words(const uint32_t* src, int64_t count, const LaunchContext& context) {
  uint32_t* const dst = context.allocate<uint32_t>(count);
  for (int64_t offset = 0; offset < count; offset += kWordsPerUpload) {
    UploadParams p{.dst = dst + offset,
                   .count = uint32_t(minimum<int64_t>(count - offset, kWordsPerUpload)),
                   .words = {}};
    std::copy_n(src + offset, p.count, p.words);
    launch_kernel(upload_words_kernel, {.block_count = 1, .threads_per_block = kWordsPerUpload}, p,
                  context);
  }
  return dst;
}

void synchronize_stream(const LaunchContext& context) {
  check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(context.stream)),
             "synchronizing the stream");
}

void zero_memory(void* dst, size_t byte_count, const LaunchContext& context) {
  check_cuda(cudaMemsetAsync(dst, 0, byte_count, static_cast<cudaStream_t>(context.stream)),
             "clearing device memory");
}

void copy_to_host(void* dst, const void* src, size_t byte_count, const LaunchContext& context) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check_cuda(cudaMemcpyAsync(dst, src, byte_count, cudaMemcpyDeviceToHost, stream),
             "copying a result to the host");
  synchronize_stream(context);
}

}  // namespace focusops::cuda
