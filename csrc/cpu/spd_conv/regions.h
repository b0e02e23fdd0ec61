// Reads and writes rectangles of pixels, converting between the caller's memory format and the
// channels-last format of the kernels.
#pragma once

#include <algorithm>

#include "common/spd_conv.h"
#include "cpu/spd_conv/transpose.h"

namespace focusops::cpu::FOCUSOPS_ISA {

template <class T>
struct NhwcView {
  T* data;  // [height, width, channels], with a channel stride of 1
  int64_t row_stride, pixel_stride;
};

// A rectangle of pixels or tiles in one image. It may extend into the padding.
struct Region {
  int64_t image, top, left, height, width;
};

// The tiles of a batch, indexed by (image, row, column). A tile is one pixel in the direct kernel.
struct TileGrid {
  int64_t row_count, column_count;

  // Splits the tiles [begin, end) at the ends of rows, and calls `visit(segment, offset)` for each
  // part, where `offset` is the index of its first tile relative to `begin`.
  template <class Visit>
  void for_each_row_segment(int64_t begin, int64_t end, Visit visit) const {
    for (int64_t tile = begin; tile < end;) {
      const int64_t width = minimum(end - tile, column_count - tile % column_count);
      visit(Region{.image = tile / column_count / row_count,
                   .top = tile / column_count % row_count,
                   .left = tile % column_count,
                   .height = 1,
                   .width = width},
            tile - begin);
      tile += width;
    }
  }
};

// Returns whether the channels of `input` are contiguous, and unless `allow_pixel_gaps` also its
// pixels within a row.
inline bool is_readable_in_place(const Tensor4dView<const float>& input, bool allow_pixel_gaps) {
  return (input.channel_stride == 1 || input.channels == 1) &&
         (allow_pixel_gaps || input.pixel_stride == input.channels);
}

// Returns a view of `region`: of `input` itself if possible, and otherwise of a zero-padded copy at
// `scratch`, which is then advanced past the copy.
inline NhwcView<const float> read_region(const Tensor4dView<const float>& input, Region region,
                                         bool allow_pixel_gaps, float*& scratch) {
  const int64_t channels = input.channels, row_size = region.width * channels;
  // The columns [begin, end) of `region` are inside the image.
  const int64_t begin = std::clamp<int64_t>(-region.left, 0, region.width);
  const int64_t end = std::clamp<int64_t>(input.width - region.left, begin, region.width);
  if (is_readable_in_place(input, allow_pixel_gaps) && end - begin == region.width &&
      region.top >= 0 && region.top + region.height <= input.height)
    return {.data = input.get_pointer(region.image, region.top, region.left),
            .row_stride = input.row_stride,
            .pixel_stride = input.pixel_stride};

  float* const copy = std::exchange(scratch, scratch + region.height * row_size);
  for (int64_t row = 0; row < region.height; ++row) {
    float* dst = copy + row * row_size;
    const int64_t y = region.top + row;
    if (y < 0 || y >= input.height || begin == end) {
      std::fill_n(dst, row_size, 0.f);
      continue;
    }
    std::fill(dst + end * channels, dst + row_size, 0.f);
    dst = std::fill_n(dst, begin * channels, 0.f);
    const float* const src = input.get_pointer(region.image, y, region.left + begin);
    if (is_readable_in_place(input, /*allow_pixel_gaps=*/false)) {
      std::copy_n(src, (end - begin) * channels, dst);
    } else if (input.pixel_stride == 1) {
      transpose(src, input.channel_stride, channels, end - begin, dst, channels);
    } else {
      for (int64_t x = 0; x < end - begin; ++x)
        for (int64_t channel = 0; channel < channels; channel += kFloatLanes)
          store_n(dst + x * channels + channel, /*stride=*/1, channels - channel,
                  load_n(src + x * input.pixel_stride + channel * input.channel_stride,
                         input.channel_stride, channels - channel));
    }
  }
  return {.data = copy, .row_stride = row_size, .pixel_stride = channels};
}

// Calls `fill(view)` to write `channel_count` channels of `region`, starting at `first_channel`.
// If `output` is planar, the view is of `scratch`, which is then transposed into `output`.
template <class Fill>
void write_region(const Tensor4dView<float>& output, Region region, int64_t first_channel,
                  int64_t channel_count, float* scratch, Fill fill) {
  float* const dst = output.get_pointer(region.image, region.top, region.left) +
                     first_channel * output.channel_stride;
  const bool is_planar = output.channel_stride != 1;
  const int64_t row_size = region.width * channel_count;
  fill(is_planar
           ? NhwcView<float>{.data = scratch, .row_stride = row_size, .pixel_stride = channel_count}
           : NhwcView<float>{.data = dst,
                             .row_stride = output.row_stride,
                             .pixel_stride = output.pixel_stride});
  for (int64_t row = 0; is_planar && row < region.height; ++row)
    transpose(scratch + row * row_size, channel_count, region.width, channel_count,
              dst + row * output.row_stride, output.channel_stride);
}

}  // namespace focusops::cpu::FOCUSOPS_ISA
