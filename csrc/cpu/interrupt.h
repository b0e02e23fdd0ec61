// Cooperative cancellation of the CPU kernels, so that Ctrl-C stops a long call.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "common/arithmetic.h"

namespace focusops::cpu {

// Throws if the current call must stop, and otherwise takes about 10 ns. Every loop whose length
// depends on the input calls it, directly or through the helpers below.
void check_interrupt();

// Makes `check_interrupt` call `handler` periodically on the thread `thread_id`, a pthread_t. The
// handler throws to stop the call, and may itself call kernels.
void set_interrupt_handler(void (*handler)(), uintptr_t thread_id);

// Within its scope, `check_interrupt` on this thread throws once `is_cancelled` is true.
class CancellationScope {
 public:
  explicit CancellationScope(const std::atomic<bool>& is_cancelled);
  CancellationScope(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  const std::atomic<bool>* const previous_flag_;
};

// Processing this many elements takes at most tens of milliseconds, even if each misses the cache.
constexpr int64_t kElementsPerInterruptCheck = 1 << 18;

// Calls `check_interrupt` in a loop whose iterations process varying numbers of elements.
class InterruptPoller {
 public:
  FOCUSOPS_INLINE void add_work(int64_t element_count) {
    remaining_count_ -= element_count;
    if (__builtin_expect(remaining_count_ > 0, 1)) return;
    remaining_count_ = kElementsPerInterruptCheck;
    check_interrupt();
  }

 private:
  int64_t remaining_count_ = kElementsPerInterruptCheck;
};

// Calls `body(chunk_begin, chunk_end)` on ranges that cover [begin, end), in order, and
// `check_interrupt` between them.
template <class Index, class Body>
FOCUSOPS_INLINE void for_each_chunk(std::type_identity_t<Index> begin, Index end, Body body) {
  while (true) {
    const Index chunk_end = minimum<Index>(begin + kElementsPerInterruptCheck, end);
    body(begin, chunk_end);
    if (__builtin_expect(chunk_end == end, 1)) return;
    check_interrupt();
    begin = chunk_end;
  }
}

// An interruptible loop that calls `body(index)` for each index in [begin, end), in order.
template <class Index, class Body>
FOCUSOPS_INLINE void for_each_index(std::type_identity_t<Index> begin, Index end, Body body) {
  for_each_chunk(begin, end,
                 [&](Index chunk_begin, Index chunk_end) __attribute__((always_inline)) {
                   for (Index index = chunk_begin; index < chunk_end; ++index) body(index);
                 });
}

template <class T>
FOCUSOPS_INLINE void copy_interruptibly(const T* src, int64_t count, T* dst) {
  for_each_chunk(0, count, [&](int64_t begin, int64_t end) {
    std::copy(src + begin, src + end, dst + begin);
  });
}

template <class T>
FOCUSOPS_INLINE void fill_interruptibly(T* dst, int64_t count, T value) {
  for_each_chunk(0, count,
                 [&](int64_t begin, int64_t end) { std::fill(dst + begin, dst + end, value); });
}

}  // namespace focusops::cpu
