#include "cpu/parallel.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "cpu/interrupt.h"

namespace focusops::cpu {
namespace {

// A forked child inherits the pool's state but not its threads, so using the pool would deadlock.
bool is_forked_child = false;
[[maybe_unused]] const int atfork_status =
    pthread_atfork(/*prepare=*/nullptr, /*parent=*/nullptr, [] { is_forked_child = true; });

thread_local bool is_inside_task = false;

// Waits until `worker_count` is 0. Only the calling thread can detect an interrupt, which it could
// not do in the barrier at the end of the parallel region.
void wait_for_workers(const std::atomic<int>& worker_count) {
  using namespace std::chrono_literals;
  // Sleeping delays the result, so it starts only when that delay is about 1% of the wait.
  constexpr auto kSpinDuration = 20ms;
  constexpr auto kSleepDuration = 200us;
  const auto spin_end = std::chrono::steady_clock::now() + kSpinDuration;
  while (worker_count > 0) {
    if (std::chrono::steady_clock::now() < spin_end) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kSleepDuration);
      check_interrupt();
    }
  }
}

}  // namespace

int get_thread_count() {
  return is_forked_child || is_inside_task ? 1 : int(torch::stable::get_num_threads());
}

void parallel_for_each(int64_t task_count, const std::function<void(int64_t)>& task) {
  const int64_t thread_count =
      task_count > 1 ? std::min<int64_t>(task_count, get_thread_count()) : 1;
  if (thread_count == 1) {
    for (int64_t index = 0; index < task_count; ++index) {
      if (index > 0) check_interrupt();
      task(index);
    }
    return;
  }
  std::atomic<int64_t> next_index{0};
  std::atomic<int> worker_count{0};  // the other threads that may be running a task
  std::atomic<bool> has_failed{false};
  // An exception that crossed torch's C interface would lose its type.
  std::exception_ptr exception;
  const std::thread::id calling_thread = std::this_thread::get_id();
  torch::stable::parallel_for(0, thread_count, /*grain_size=*/1, [&](int64_t, int64_t) {
    const CancellationScope cancellation_scope(has_failed);
    const bool is_worker = std::this_thread::get_id() != calling_thread;
    if (is_worker) ++worker_count;
    is_inside_task = true;
    try {
      for (int64_t index = next_index++; index < task_count; index = next_index++) {
        check_interrupt();
        task(index);
      }
      if (!is_worker) wait_for_workers(worker_count);
    } catch (...) {
      if (!has_failed.exchange(true)) exception = std::current_exception();
    }
    is_inside_task = false;
    if (is_worker) --worker_count;
  });
  if (exception) std::rethrow_exception(exception);
}

}  // namespace focusops::cpu
