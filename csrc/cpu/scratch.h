// Thread-local scratch memory that persists between calls. For small layers, the page faults of a
// new allocation would take longer than the convolution.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>

namespace focusops::cpu {

enum class ScratchKind { weights, inputs, accumulators, staging };
constexpr size_t kScratchKindCount = size_t(ScratchKind::staging) + 1;

// Returns memory that is aligned to a cache line, and valid until this thread's next call with the
// same `kind`.
void* get_scratch_bytes(ScratchKind kind, size_t byte_count);

template <class T>
T* get_scratch(ScratchKind kind, size_t count) {
  return static_cast<T*>(get_scratch_bytes(kind, count * sizeof(T)));
}

struct ScratchBuffer {
  std::unique_ptr<void, decltype(&free)> memory{nullptr, free};
  size_t capacity = 0;
};

// Within its scope, this thread has separate scratch memory, and earlier pointers stay valid.
class NestedScratchScope {
 public:
  NestedScratchScope();
  ~NestedScratchScope();

 private:
  std::array<ScratchBuffer, kScratchKindCount> outer_buffers_;
};

}  // namespace focusops::cpu
