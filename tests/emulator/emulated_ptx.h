// The wrappers of cuda/spd_conv/ptx.cuh, following the fragment layouts in NVIDIA's PTX manual.
#pragma once

#include <deque>
#include <vector>

#include "common/half.h"

namespace focusops::cuda {

template <class T>
T cvt_rn(float x) {
  if constexpr (std::is_same_v<T, float>) return x;
  if constexpr (std::is_same_v<T, Half>) return bit_cast<Half>(_Float16(x));
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return BFloat16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
}

template <class T>
Vec2<T> cvt_rn_x2(float first, float second) {
  return {cvt_rn<T>(first), cvt_rn<T>(second)};
}

template <class T>
float cvt_f32(T x) {
  return widen(x);
}

template <class T>
T load_global_nc(const T* src) {
  return *src;
}

inline void barrier_sync() { __syncthreads(); }

inline uint32_t cvt_rna_tf32(uint32_t bits) { return (bits + 0x1000) & ~0x1fffu; }

struct alignas(16) Bytes16 {
  char bytes[16];
};
using CopyGroup = std::vector<std::pair<Bytes16*, Bytes16>>;
inline CopyGroup uncommitted_copies[1024];  // by thread
inline std::deque<CopyGroup> committed_groups[1024];

// Fills `dst` with NaN immediately, and writes the data only in `cp_async_wait_group`. This exposes
// both a copy that starts while `dst` is still in use and a read before the copy completes.
inline void cp_async_16(void* dst, const void* src, bool predicate) {
  uncommitted_copies[threadIdx.x].emplace_back(
      static_cast<Bytes16*>(dst),
      predicate ? Bytes16(*static_cast<const Bytes16*>(src)) : Bytes16{});
  memset(dst, 0xff, sizeof(Bytes16));
}

inline void cp_async_commit_group() {
  committed_groups[threadIdx.x].push_back(std::exchange(uncommitted_copies[threadIdx.x], {}));
}

template <int kMaxPendingGroups>
void cp_async_wait_group() {
  for (auto& groups = committed_groups[threadIdx.x]; groups.size() > kMaxPendingGroups;
       groups.pop_front())
    for (const auto& [dst, bytes] : groups.front()) *dst = bytes;
}

inline void ldmatrix_x4(uint32_t (&words)[4], const void* row, int line = __builtin_LINE()) {
  const Bytes16 row_bytes = *static_cast<const Bytes16*>(row);
  const auto rows = emulator::warp_all_gather(bit_cast<std::array<uint32_t, 4>>(row_bytes), line);
  const unsigned lane = threadIdx.x % 32;
  for (unsigned matrix = 0; matrix < 4; ++matrix)
    words[matrix] = rows(8 * matrix + lane / 4)[lane % 4];
}

template <class T>
void mma_sync(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b,
              int line = __builtin_LINE()) {
  const auto fragments =
      emulator::warp_all_gather(std::array{a[0], a[1], a[2], a[3], b[0], b[1]}, line);
  const auto dot = [](uint32_t x, uint32_t y) {
    if constexpr (std::is_same_v<T, float>) {
      return bit_cast<float>(x) * bit_cast<float>(y);
    } else {
      return widen(T(x & 0xffff)) * widen(T(y & 0xffff)) + widen(T(x >> 16)) * widen(T(y >> 16));
    }
  };
  const unsigned lane = threadIdx.x % 32;
  for (unsigned i = 0; i < 4; ++i)
    for (unsigned word = 0; word < 8; ++word)
      d[i] += dot(fragments(lane / 4 * 4 + word % 4)[i / 2 + word / 4 * 2],
                  fragments((lane % 4 * 2 + i % 2) * 4 + word % 4)[4 + word / 4]);
}

}  // namespace focusops::cuda
