#include "cpu/interrupt.h"

#include <pthread.h>
#include <time.h>

#include <stdexcept>

#include "cpu/scratch.h"

namespace focusops::cpu {
namespace {

// Python's handler takes the GIL, for which it waits 5 ms if another thread is running Python code.
constexpr int64_t kHandlerIntervalMilliseconds = 200;

#ifdef CLOCK_MONOTONIC_COARSE
constexpr clockid_t kClock = CLOCK_MONOTONIC_COARSE;
#else
constexpr clockid_t kClock = CLOCK_MONOTONIC;
#endif

void (*interrupt_handler)() = nullptr;
std::atomic<uintptr_t> handler_thread_id{0};
int64_t next_handler_time = 0;  // in milliseconds; only the handler's thread accesses it
thread_local const std::atomic<bool>* cancellation_flag = nullptr;

// The thread that forks is the only thread of the child, and becomes Python's main thread.
[[maybe_unused]] const int atfork_status =
    pthread_atfork(/*prepare=*/nullptr, /*parent=*/nullptr, [] {
      if (interrupt_handler) handler_thread_id = uintptr_t(pthread_self());
    });

int64_t get_milliseconds() {
  timespec time;
  clock_gettime(kClock, &time);
  return int64_t{time.tv_sec} * 1000 + time.tv_nsec / 1'000'000;
}

}  // namespace

void set_interrupt_handler(void (*handler)(), uintptr_t thread_id) {
  interrupt_handler = handler;
  handler_thread_id = thread_id;
}

void check_interrupt() {
  // `parallel_for_each` discards this exception, and rethrows the one that set the flag.
  if (cancellation_flag && *cancellation_flag) throw std::runtime_error("the task was cancelled");
  if (uintptr_t(pthread_self()) != handler_thread_id || get_milliseconds() < next_handler_time)
    return;
  // A kernel that the handler calls must not overwrite the interrupted kernel's scratch memory.
  const NestedScratchScope scratch_scope;
  interrupt_handler();
  next_handler_time = get_milliseconds() + kHandlerIntervalMilliseconds;
}

CancellationScope::CancellationScope(const std::atomic<bool>& is_cancelled)
    : previous_flag_(std::exchange(cancellation_flag, &is_cancelled)) {}

CancellationScope::~CancellationScope() { cancellation_flag = previous_flag_; }

}  // namespace focusops::cpu
