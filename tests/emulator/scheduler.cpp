// Runs each CUDA thread as a fiber. When a fiber blocks, a random runnable fiber resumes.
// Built without sanitizers, which would report the stack switches as errors.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

int max_shared_bytes = 227 << 10;
std::atomic<uint64_t> synchronization_count;

namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kMaxYieldsWithoutProgress = 1 << 22;

struct Fiber;

struct Barrier {
  std::vector<Fiber*> waiting;
  int line = 0;
};

struct Warp {
  Barrier barrier;
  // Double-buffered: one lane may start the next exchange while another still reads this one.
  LaneValue values[2][32];
  uint32_t reductions[2];
};

struct Block {
  unsigned index;
  Barrier barrier;
  int predicate_counts[2];  // double-buffered, as in Warp
  std::vector<Warp> warps;
  std::unique_ptr<char[]> shared;
};

struct Fiber {
  void* context[5];
  Block* block;
  unsigned thread, exchange_count, sync_count;
};

std::deque<Fiber> fibers;
std::vector<Fiber*> runnable;
Fiber* current;
Fiber host;
size_t unfinished_count, yields_without_progress;
uint64_t launch_count, cooperative_launch_count;
std::vector<unsigned> pending_blocks;
std::deque<Block> resident_blocks;
size_t resident_block_limit, block_shared_bytes;
const std::function<void()>* kernel;
std::minstd_rand generator;

[[noreturn]] void abort_with_message(const char* message) {
  fprintf(stderr, "emulator: %s\n", message);
  abort();
}

// These builtins skip the system call that swapcontext makes at each switch.
__attribute__((noinline)) void resume_fiber(Fiber* next) {
  current = next;
  __builtin_longjmp(next->context, 1);
}

__attribute__((noinline)) void switch_to(Fiber* next) {
  if (!__builtin_setjmp(current->context)) resume_fiber(next);
}

void switch_fiber() {
  if (runnable.empty()) {
    if (unfinished_count)
      abort_with_message("deadlock: threads wait at a barrier that others never reach");
    return switch_to(&host);
  }
  // Usually pick a recently queued fiber, so that some warps run far ahead and locality is good.
  const uint64_t random_value = generator();
  const size_t choice_count =
      random_value % 256 ? std::min<size_t>(runnable.size(), 32) : runnable.size();
  std::swap(runnable.rbegin()[random_value * choice_count >> 31], runnable.back());
  Fiber* const next = runnable.back();
  runnable.pop_back();
  threadIdx = next->thread;
  blockIdx = next->block->index;
  switch_to(next);
}

void arrive_and_wait(Barrier& barrier, size_t thread_count, int line) {
  if (!barrier.waiting.empty() && barrier.line != line)
    abort_with_message("threads arrived at different barriers");
  yields_without_progress = 0;
  barrier.line = line;
  barrier.waiting.push_back(current);
  if (barrier.waiting.size() == thread_count) {
    runnable.insert(runnable.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  switch_fiber();
}

void fiber_main() {
  switch_to(&host);
  for (;;) {
    (*kernel)();
    --unfinished_count;
    switch_fiber();
  }
}

void add_fiber() {
  ucontext_t start;
  getcontext(&start);
  void* const stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  // Offset each stack top, so that the stacks do not all map to the same cache sets.
  start.uc_stack = {stack, 0, kStackBytes - fibers.size() % 509 * 64};
  makecontext(&start, fiber_main, 0);
  current = &fibers.emplace_back();
  if (!__builtin_setjmp(host.context)) setcontext(&start);
}

void start_pending_block() {
  const size_t first_fiber = resident_blocks.size() * blockDim.x;
  Block& block = resident_blocks.emplace_back();
  block.index = pending_blocks.back();
  pending_blocks.pop_back();
  block.warps.resize(blockDim.x / 32);
  block.shared.reset(new char[block_shared_bytes]);
  memset(block.shared.get(), 0xff, block_shared_bytes);  // NaN exposes uninitialized reads
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[first_fiber + thread];
    fiber.block = &block;
    fiber.thread = thread;
    fiber.exchange_count = 0;
    fiber.sync_count = 0;
    runnable.push_back(&fiber);
  }
  unfinished_count += blockDim.x;
}

}  // namespace

bool run_grid(const std::function<void()>& body, dim3 blocks, dim3 threads, size_t shared_bytes,
              bool is_cooperative) {
  constexpr unsigned kMaxResidentBlocks = kSmCount * kBlocksPerSm;
  if (blocks.x == 0 || blocks.x >> 31 || threads.x % 32 || threads.x > 1024 ||
      shared_bytes > size_t(max_shared_bytes) || (is_cooperative && blocks.x > kMaxResidentBlocks))
    return false;
  static std::mutex launch_mutex;
  const std::lock_guard lock(launch_mutex);
  ++launch_count;
  kernel = &body;
  gridDim = blocks;
  blockDim = threads;
  block_shared_bytes = shared_bytes;
  cooperative_launch_count += is_cooperative;
  pending_blocks.resize(blocks.x);
  std::iota(pending_blocks.begin(), pending_blocks.end(), 0);
  std::shuffle(pending_blocks.begin(), pending_blocks.end(), generator);
  // In an ordinary launch, blocks run one at a time, except that a sleeping thread lets more start.
  resident_block_limit = is_cooperative ? blocks.x : 1 + generator() % kMaxResidentBlocks;
  while (fibers.size() < resident_block_limit * threads.x) add_fiber();
  while (!pending_blocks.empty()) {
    do {
      start_pending_block();
    } while (is_cooperative && !pending_blocks.empty());
    current = &host;
    switch_fiber();
    resident_blocks.clear();
  }
  return true;
}

int sync_block(bool predicate, int line) {
  Block& block = *current->block;
  int& count = block.predicate_counts[current->sync_count++ % 2];
  count = (block.barrier.waiting.empty() ? 0 : count) + predicate;
  arrive_and_wait(block.barrier, blockDim.x, line);
  return count;
}

void yield() {
  if (!pending_blocks.empty() && resident_blocks.size() < resident_block_limit)
    start_pending_block();
  ++yields_without_progress;
  if (yields_without_progress > kMaxYieldsWithoutProgress)
    abort_with_message("deadlock: a block spins on a barrier that another never reaches");
  runnable.push_back(current);
  std::swap(runnable[generator() % runnable.size()], runnable.back());
  switch_fiber();
}

const LaneValue* exchange_lane_values(const LaneValue& value, int line) {
  Warp& warp = current->block->warps[current->thread / 32];
  LaneValue* const values = warp.values[current->exchange_count++ % 2];
  values[current->thread % 32] = value;
  arrive_and_wait(warp.barrier, 32, line);
  return values;
}

uint32_t warp_reduce(uint32_t value, uint32_t (*reduce)(uint32_t, uint32_t), int line) {
  Warp& warp = current->block->warps[current->thread / 32];
  uint32_t& result = warp.reductions[current->exchange_count++ % 2];
  result = warp.barrier.waiting.empty() ? value : reduce(result, value);
  arrive_and_wait(warp.barrier, 32, line);
  return result;
}

}  // namespace emulator

void* get_dynamic_shared_memory() { return emulator::current->block->shared.get(); }

// The tests call these through ctypes.
#pragma GCC visibility push(default)
extern "C" {
uint64_t emulated_launches() { return emulator::launch_count; }
uint64_t emulated_cooperative_launches() { return emulator::cooperative_launch_count; }
uint64_t emulated_synchronizations() { return emulator::synchronization_count; }
int exchange_emulated_shared_bytes(int byte_count) {
  return std::exchange(emulator::max_shared_bytes, byte_count);
}
}
#pragma GCC visibility pop
