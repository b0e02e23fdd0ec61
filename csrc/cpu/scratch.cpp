#include "cpu/scratch.h"

#include <new>

#include "cpu/buffer.h"

namespace focusops::cpu {
namespace {

thread_local std::array<ScratchBuffer, kScratchKindCount> thread_buffers;

}  // namespace

void* get_scratch_bytes(ScratchKind kind, size_t byte_count) {
  ScratchBuffer& buffer = thread_buffers[size_t(kind)];
#ifdef __SANITIZE_ADDRESS__
  buffer.capacity = 0;  // ASan detects an overrun only if the allocation has the exact size.
#endif
  if (byte_count > buffer.capacity) {
    const size_t alignment = byte_count < kHugePageBytes ? kCacheLineBytes : kHugePageBytes;
    void* allocation;
    if (posix_memalign(&allocation, alignment, byte_count)) throw std::bad_alloc();
    advise_huge_pages(allocation, byte_count);
    buffer.memory.reset(allocation);
    buffer.capacity = byte_count;
  }
  return buffer.memory.get();
}

NestedScratchScope::NestedScratchScope() { thread_buffers.swap(outer_buffers_); }

NestedScratchScope::~NestedScratchScope() { thread_buffers.swap(outer_buffers_); }

}  // namespace focusops::cpu
