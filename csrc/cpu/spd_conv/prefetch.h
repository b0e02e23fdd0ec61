// Software prefetching, interleaved with the GEMM so that memory latency overlaps with arithmetic.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/spd_conv/regions.h"

namespace focusops::cpu::FOCUSOPS_ISA {

// `address` need not be valid.
struct PrefetchCursor {
  uintptr_t address;
  int64_t bytes_per_step;

  FOCUSOPS_INLINE void prefetch_and_advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/2);
    address += bytes_per_step;
  }
};

// Prefetches `count` elements, starting at `base + offset`, which may be out of bounds.
template <class T>
FOCUSOPS_INLINE void prefetch_range(const T* base, int64_t offset, int64_t count) {
  PrefetchCursor cursor{.address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(T),
                        .bytes_per_step = kCacheLineBytes};
  for (size_t byte = 0; byte < count * sizeof(T); byte += kCacheLineBytes)
    cursor.prefetch_and_advance();
}

// A queue of address ranges, which the steps of the GEMM microkernel prefetch at a constant rate.
class Prefetcher {
 public:
  void add_range(const float* begin, int64_t count) {
    ranges_.push_back({.address = reinterpret_cast<uintptr_t>(begin),
                       .byte_count = count * int64_t{sizeof(float)}});
    total_bytes_ += ranges_.back().byte_count;
  }

  // Adds `channel_count` channels, from `first_channel`, of the part of `region` inside the image.
  template <class T>
  void add_region(const Tensor4dView<T>& tensor, Region region, int64_t first_channel,
                  int64_t channel_count) {
    const int64_t left = maximum<int64_t>(region.left, 0);
    const int64_t width = minimum(region.left + region.width, tensor.width) - left;
    const int64_t bottom = minimum(region.top + region.height, tensor.height);
    const bool is_planar = tensor.channel_stride != 1;
    // Skip short rows, and layouts in which most of each cache line would not be used.
    if (is_planar ? tensor.pixel_stride != 1 || width < kMinPlanarWidth
                  : 2 * channel_count < tensor.pixel_stride || width <= 0)
      return;
    const int64_t channel_end = first_channel + (is_planar ? channel_count : 1);
    for (int64_t y = maximum<int64_t>(region.top, 0); y < bottom; ++y)
      for (int64_t channel = first_channel; channel < channel_end; ++channel)
        add_range(tensor.get_pointer(region.image, y, left) + channel * tensor.channel_stride,
                  width * tensor.pixel_stride);
  }

  // Sets the rate so that the queue is empty after about 4/5 of `step_count` steps.
  void set_step_count(int64_t step_count) {
    bytes_per_step_ = minimum<int64_t>(ceil_div(total_bytes_ * 5 / 4, step_count), kCacheLineBytes);
  }

  // Returns the cursor for the next `step_count` steps.
  FOCUSOPS_INLINE PrefetchCursor take_cursor(int64_t step_count) {
    if (next_range_ == ranges_.size())
      return {.address = reinterpret_cast<uintptr_t>(this), .bytes_per_step = 0};
    Range& range = ranges_[next_range_];
    const int64_t byte_count = bytes_per_step_ * step_count;
    range.byte_count -= byte_count;
    next_range_ += range.byte_count <= 0;
    return {.address = std::exchange(range.address, range.address + byte_count),
            .bytes_per_step = bytes_per_step_};
  }

  void clear() {
    ranges_.clear();
    next_range_ = 0;
    total_bytes_ = 0;
  }

 private:
  static constexpr int64_t kMinPlanarWidth = 64;

  struct Range {
    uintptr_t address;
    int64_t byte_count;
  };

  std::vector<Range> ranges_;
  size_t next_range_ = 0;
  int64_t total_bytes_ = 0, bytes_per_step_ = 0;
};

}  // namespace focusops::cpu::FOCUSOPS_ISA
