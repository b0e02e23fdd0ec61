// The implicit GEMM copies aligned 16-byte vectors of channels. An input or weight with another
// layout, such as NCHW or an RGB image, is first repacked into padded NHWC.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/spd_conv/implicit_gemm_params.cuh"
#include "cuda/spd_conv/ptx.cuh"

namespace focusops::cuda {

template <class T>
bool is_first_pixel_vector_aligned(const Tensor4dView<const T>& x) {
  return x.channel_stride == 1 && x.channels % Vec128<T>::kSize == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % sizeof(Vec128<T>) == 0;
}

template <class T>
bool is_vector_aligned(const Tensor4dView<const T>& x) {
  return is_first_pixel_vector_aligned(x) &&
         (x.pixel_stride | x.row_stride | x.image_stride) % Vec128<T>::kSize == 0;
}

// Also requires vector alignment. `weight` has equal height and width.
template <class T>
bool is_contiguous_nhwc(const Tensor4dView<const T>& weight) {
  const int64_t row_size = weight.width * weight.channels;
  return is_first_pixel_vector_aligned(weight) && weight.image_stride == weight.height * row_size &&
         (weight.width == 1 ||
          (weight.pixel_stride == weight.channels && weight.row_stride == row_size));
}

constexpr int kRepackThreads = 256;

template <class T>
struct RepackParams {
  Tensor4dView<const T> src;
  Vec128<T>* dst;  // [pixel_count, vectors_per_pixel]
  int pixel_count, vectors_per_pixel, warp_count;
  FastDivmod sectors_per_pixel, dst_width, dst_height, src_channels, scale;
};

// A warp writes one 32-byte sector, which is two vectors, of each of 32 pixels.
template <class T>
__global__ void __launch_bounds__(kRepackThreads) repack_kernel(RepackParams<T> p) {
  for (int64_t warp = grid_thread_rank() / kWarpSize; warp < p.warp_count;
       warp += grid_thread_count() / kWarpSize) {
    const auto [pixel_group, sector] = p.sectors_per_pixel.divmod(int(warp));
    const int pixel = pixel_group * kWarpSize + lane_id();
    if (pixel >= p.pixel_count) continue;
    const auto [row, dst_x] = p.dst_width.divmod(pixel);
    const auto [image, dst_y] = p.dst_height.divmod(row);
    const auto load_channels = [&, image = image, dst_y = dst_y, dst_x = dst_x](int spd_channel,
                                                                                auto& elements) {
      const auto [phase, channel] = p.src_channels.divmod(spd_channel);
      const auto [phase_x, phase_y] = p.scale.divmod(phase);
      const int scale = p.scale.divisor(), y = dst_y * scale + phase_y, x = dst_x * scale + phase_x;
      const bool is_valid = phase_x < scale && y < int(p.src.height) && x < int(p.src.width);
      const T* const src = p.src.get_pointer(image, y, x) + channel * p.src.channel_stride;
#pragma unroll
      for (int i = 0; i < int(sizeof elements / sizeof(T)); ++i)
        elements[i] = is_valid ? load_global_nc(src + i * p.src.channel_stride) : T{};
    };
    Vec128<T> vectors[2];
    constexpr int kSize = Vec128<T>::kSize;
    if (p.src_channels.divisor() % kSize == 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) load_channels((2 * sector + i) * kSize, vectors[i].elements);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kSize; ++i) {
        T element[1];
        load_channels(2 * sector * kSize + i, element);
        vectors[i / kSize].elements[i % kSize] = element[0];
      }
    }
    Vec128<T>* const dst = p.dst + (int64_t{pixel} * p.vectors_per_pixel + 2 * sector);
    dst[0] = vectors[0];
    if (2 * sector + 1 < p.vectors_per_pixel) dst[1] = vectors[1];
  }
}

// Returns the space-to-depth of `src` by `scale` in NHWC, zero-padded to whole vectors of channels.
template <class T>
Tensor4dView<const T> repack(const Tensor4dView<const T>& src, int64_t image_count, int64_t scale,
                             const LaunchContext& context) {
  const int64_t height = ceil_div(src.height, scale), width = ceil_div(src.width, scale);
  const int64_t pixel_count = image_count * height * width;
  const int64_t vectors_per_pixel = ceil_div(square(scale) * src.channels, Vec128<T>::kSize);
  const int64_t sectors_per_pixel = ceil_div(vectors_per_pixel, 2);
  const int64_t warp_count = ceil_div(pixel_count, kWarpSize) * sectors_per_pixel;
  Vec128<T>* const dst = context.allocate<Vec128<T>>(pixel_count * vectors_per_pixel);
  launch_kernel(repack_kernel<T>, make_grid_stride_config(warp_count * kWarpSize, kRepackThreads),
                RepackParams<T>{.src = src,
                                .dst = dst,
                                .pixel_count = int(pixel_count),
                                .vectors_per_pixel = int(vectors_per_pixel),
                                .warp_count = int(warp_count),
                                .sectors_per_pixel = FastDivmod(sectors_per_pixel),
                                .dst_width = FastDivmod(width),
                                .dst_height = FastDivmod(height),
                                .src_channels = FastDivmod(src.channels),
                                .scale = FastDivmod(scale)},
                context);
  const int64_t channels = vectors_per_pixel * Vec128<T>::kSize;
  return {.data = reinterpret_cast<const T*>(dst),
          .channels = channels,
          .height = height,
          .width = width,
          .image_stride = height * width * channels,
          .channel_stride = 1,
          .row_stride = width * channels,
          .pixel_stride = channels};
}

}  // namespace focusops::cuda
