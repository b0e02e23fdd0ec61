// Tests the host code that depends on the driver and the GPU, against emulated devices.
#include <cstdio>

#include "cuda/launch.cuh"
#include "cuda/spd_conv/eligibility.h"

using namespace focusops::cuda;

namespace {

int failure_count = 0;

void expect_true(bool condition, int line = __builtin_LINE()) {
  if (condition) return;
  fprintf(stderr, "check failed at line %d\n", line);
  ++failure_count;
}

constexpr ConvShape kSmallShape{.image_count = 1,
                                .channels = 8,
                                .height = 64,
                                .width = 64,
                                .filter_count = 16,
                                .kernel_size = 3,
                                .scale = 2,
                                .stride = 1,
                                .padding = 1,
                                .element_size = 2};

__global__ void empty_kernel(int) {}

void test_launch_sets_device_only_if_different() {
  const auto launch_on = [](int device) {
    launch_kernel(empty_kernel, {.block_count = 1, .threads_per_block = 32}, 0,
                  {.device = device, .stream = nullptr, .allocate_bytes = {}});
  };
  launch_on(0);
  expect_true(emulator::set_device_count == 0);
  launch_on(1);
  launch_on(1);
  expect_true(emulator::set_device_count == 1 && emulator::current_device == 1);
}

// The architecture is cached per device, so each case uses its own device.
void test_implicit_gemm_requires_sm80_code() {
  emulator::ptx_version = 75;
  expect_true(!supports_implicit_gemm(/*device=*/2, kSmallShape));
  emulator::ptx_version = 80;
  expect_true(supports_implicit_gemm(/*device=*/3, kSmallShape));
  expect_true(!supports_implicit_gemm(/*device=*/2, kSmallShape));
}

void test_implicit_gemm_requires_loadable_code() {
  for (const cudaError_t status : {cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion,
                                   cudaErrorNoKernelImageForDevice}) {
    emulator::module_load_status = status;
    expect_true(!supports_implicit_gemm(/*device=*/4, kSmallShape));
  }
  emulator::module_load_status = cudaSuccess;
  expect_true(supports_implicit_gemm(/*device=*/4, kSmallShape));
}

void test_implicit_gemm_size_limits() {
  const auto is_supported_with = [](int64_t ConvShape::* field, int64_t value) {
    ConvShape shape = kSmallShape;
    shape.*field = value;
    return supports_implicit_gemm(/*device=*/0, shape);
  };
  expect_true(is_supported_with(&ConvShape::image_count, 1 << 15));  // 2^30 input elements
  expect_true(!is_supported_with(&ConvShape::image_count, (1 << 15) + 1));
  expect_true(!is_supported_with(&ConvShape::image_count, INT64_MAX));
  expect_true(!is_supported_with(&ConvShape::padding, 1 << 14));       // output positions
  expect_true(!is_supported_with(&ConvShape::filter_count, 1 << 25));  // repacked weight
}

}  // namespace

int main() {
  test_launch_sets_device_only_if_different();
  test_implicit_gemm_requires_sm80_code();
  test_implicit_gemm_requires_loadable_code();
  test_implicit_gemm_size_limits();
  return failure_count != 0;
}
