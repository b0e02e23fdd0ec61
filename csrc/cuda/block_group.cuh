// Synchronization among the blocks of one launch.
#pragma once

#include "cuda/warp.cuh"

namespace focusops::cuda {

constexpr unsigned kPollNanoseconds = 20;

__device__ inline uint32_t load_volatile(const uint32_t& word) {
  return static_cast<const volatile uint32_t&>(word);
}

// Note [Registration]
// Blocks can wait for each other only if all are resident. A cooperative launch guarantees that,
// but cannot start until other streams have vacated enough of the GPU. In an ordinary launch, each
// block registers when it starts, and the first one closes the registration after a short time. The
// members are then resident, because they have started, and later blocks exit.
struct GridRegistry {
  static constexpr uint32_t kClosed = 1u << 31;

  uint32_t registered_count, member_count;  // both must start at zero

  // One thread of each block calls this. Returns its rank, or at least kClosed if it came too late.
  __device__ uint32_t register_block() { return atomicAdd(&registered_count, 1u); }

  // The block of rank 0 calls this. It publishes that block's earlier writes to the members.
  __device__ void close(bool is_cooperative) {
    constexpr int kMaxPolls = 16;  // a few microseconds, in which an idle GPU starts every block
    for (int poll = 0; is_cooperative || poll < kMaxPolls; ++poll) {
      if (load_volatile(registered_count) == gridDim.x) break;
      __nanosleep(kPollNanoseconds);
    }
    const uint32_t count = atomicAdd(&registered_count, kClosed);
    __threadfence();
    static_cast<volatile uint32_t&>(member_count) = count;
  }

  __device__ uint32_t wait_for_member_count() const {
    while (load_volatile(member_count) == 0) __nanosleep(kPollNanoseconds);
    __threadfence();
    return load_volatile(member_count);
  }
};

// Resident blocks that process one image and synchronize only with each other. The accessors are
// named as in cooperative_groups. `*arrival_count` must start at zero.
class BlockGroup {
 public:
  __device__ BlockGroup(uint32_t block_count, uint32_t block_rank, uint32_t* arrival_count)
      : block_count_(block_count), block_rank_(block_rank), arrival_count_(arrival_count) {}

  __device__ uint32_t num_blocks() const { return block_count_; }
  __device__ uint32_t block_rank() const { return block_rank_; }
  __device__ uint32_t num_threads() const { return block_count_ * blockDim.x; }
  __device__ uint32_t thread_rank() const { return block_rank() * blockDim.x + threadIdx.x; }
  __device__ uint32_t num_warps() const { return num_threads() / kWarpSize; }
  // Consecutive ranks are in different blocks, so that work for a few warps spreads over many SMs.
  __device__ uint32_t warp_rank() const {
    return threadIdx.x / kWarpSize * block_count_ + block_rank();
  }

  // A barrier that also makes every thread's writes visible to the whole group.
  __device__ void sync() {
    __syncthreads();
    if (block_count_ == 1) return;
    expected_arrivals_ += block_count_;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrival_count_, 1u);
      while (int32_t(load_volatile(*arrival_count_) - expected_arrivals_) < 0)
        __nanosleep(kPollNanoseconds);
      __threadfence();
    }
    __syncthreads();
  }

 private:
  uint32_t block_count_, block_rank_, expected_arrivals_ = 0;
  uint32_t* arrival_count_;
};

// Allocates consecutive indices in a list that many threads append to. `*counter` starts at zero
// and only increases, because clearing it would cost a barrier. Each thread has its own copy of
// this object.
class AppendCounter {
 public:
  __device__ explicit AppendCounter(uint32_t* counter) : counter_(counter) {}

  // Returns the first of `count` indices.
  __device__ uint32_t allocate_indices(uint32_t count) {
    return atomicAdd(counter_, count) - base_;
  }

  // A barrier must separate `size` and `reset` from every `allocate_indices`, before and after.
  __device__ uint32_t size() const { return *counter_ - base_; }
  __device__ void reset() { base_ = *counter_; }

 private:
  uint32_t* counter_;
  uint32_t base_ = 0;
};

}  // namespace focusops::cuda
