// Uninitialized heap buffers, backed by huge pages where they are large enough.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace focusops::cpu {

constexpr int kCacheLineBytes = 64;
constexpr size_t kHugePageBytes = 2 << 20;

// Faulting in a large buffer in 4 KB pages can take longer than filling it.
inline void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t byte_count) {
#ifdef MADV_HUGEPAGE
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + kHugePageBytes - 1) & -kHugePageBytes;
  const uintptr_t end = (address + byte_count) & -kHugePageBytes;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
using Buffer = std::unique_ptr<T[]>;

template <class T>
Buffer<T> allocate_uninitialized(size_t count) {
  Buffer<T> buffer(new T[count]);
  if (count * sizeof(T) >= kHugePageBytes) advise_huge_pages(buffer.get(), count * sizeof(T));
  return buffer;
}

}  // namespace focusops::cpu
