// A word of pinned host memory through which a kernel returns a value. This saves the copy to the
// host, and lets the host continue before the kernel has finished.
#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "cuda/launch.cuh"

namespace focusops::cuda {

class MappedWord {
 public:
  // Words are reused, because allocating pinned memory is slow and freeing it synchronizes.
  MappedWord() {
    const std::lock_guard lock(mutex_);
    if (free_words_.empty()) {
      void* word;
      check_cuda(
          cudaHostAlloc(&word, sizeof(uint64_t), cudaHostAllocPortable | cudaHostAllocMapped),
          "allocating pinned memory");
      free_words_.push_back(static_cast<uint64_t*>(word));
    }
    word_ = free_words_.back();
    free_words_.pop_back();
    *word_ = kUnset;
  }

  MappedWord(const MappedWord&) = delete;
  MappedWord& operator=(const MappedWord&) = delete;

  ~MappedWord() {
    const std::lock_guard lock(mutex_);
    free_words_.push_back(word_);
  }

  // Unified addressing makes the pointer valid on every device.
  uint64_t* get_pointer() const { return word_; }

  // Returns the value that a kernel on the stream stores, which must not be all ones, and resets
  // the word. The kernel must store exactly once.
  uint64_t wait_for_value(const LaunchContext& context) {
    volatile uint64_t& word = *word_;
    const auto deadline = std::chrono::steady_clock::now() + kMaxPollingTime;
    while (word == kUnset && std::chrono::steady_clock::now() < deadline) {
    }
    if (word == kUnset) synchronize_stream(context);  // also reports a failed kernel
    const uint64_t value = word;
    word = kUnset;
    return value;
  }

 private:
  static constexpr uint64_t kUnset = ~uint64_t{0};
  static constexpr std::chrono::microseconds kMaxPollingTime{200};

  static inline std::mutex mutex_;
  static inline std::vector<uint64_t*> free_words_;

  uint64_t* word_;
};

}  // namespace focusops::cuda
