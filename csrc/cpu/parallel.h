// Parallel loops on torch's thread pool. ops/cpu/parallel.cpp has the definitions that need torch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "common/arithmetic.h"

namespace focusops::cpu {

// Returns the size of the thread pool, or 1 inside a task or in a forked child.
int get_thread_count();

// Runs task(0) to task(task_count - 1) with dynamic scheduling, and `check_interrupt` between
// them. The first exception cancels the other tasks, and is rethrown.
void parallel_for_each(int64_t task_count, const std::function<void(int64_t)>& task);

// Calls `body(begin, end)` on ranges of `grain_size` that cover [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t grain_size, Body body) {
  if (count <= grain_size) return body(int64_t{0}, count);
  parallel_for_each(ceil_div(count, grain_size), [&](int64_t task) {
    body(task * grain_size, std::min(count, (task + 1) * grain_size));
  });
}

// Calls `body(begin, end)` on ranges of at most `max_range_size` that cover [0, count). The number
// of ranges is a multiple of the thread count, if `count` allows it.
template <class Body>
void parallel_for_balanced(int64_t count, int64_t max_range_size, Body body) {
  const int64_t thread_count = get_thread_count();
  const int64_t range_count =
      std::min(count, ceil_div(ceil_div(count, max_range_size), thread_count) * thread_count);
  parallel_for_each(range_count, [&](int64_t range) {
    body(count * range / range_count, count * (range + 1) / range_count);
  });
}

}  // namespace focusops::cpu
