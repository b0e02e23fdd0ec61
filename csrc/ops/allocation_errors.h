// Converts the failure of a tensor allocation, which torch's C interface reports only as a status
// code, to an exception that tells running out of memory from other causes.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

namespace focusops::ops {

// torch may convert any exception to RuntimeError, so `call_op` in focusops/_extension.py
// recognizes this one by the "std::bad_alloc" at the start of its message.
class OutOfMemoryError : public std::bad_alloc {
 public:
  explicit OutOfMemoryError(const std::string& cause) : message_("std::bad_alloc: " + cause) {}

  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// Returns the message of this thread's last failed call to torch. Before torch 2.13, which only
// logs the message, it returns an empty string.
inline std::string get_torch_error_message() {
  void* const getter = dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace");
  return getter ? reinterpret_cast<const char* (*)()>(getter)() : "";
}

[[noreturn]] inline void throw_allocation_error(const std::vector<int64_t>& sizes,
                                                int64_t element_size) {
  const std::string message = get_torch_error_message();
  if (message.empty()) {
    int64_t byte_count = element_size;
    for (const int64_t size : sizes)
      if (__builtin_mul_overflow(byte_count, size, &byte_count))
        throw std::runtime_error("focusops could not allocate a tensor: its size overflowed int64");
    throw OutOfMemoryError("could not allocate " + std::to_string(byte_count) +
                           " bytes; torch has logged the cause");
  }
  // These are the messages of torch's CUDA allocator, of its CPU allocator, and of operator new.
  for (const char* phrase : {"out of memory", "can't allocate memory", "std::bad_alloc"})
    if (message.find(phrase) != std::string::npos) throw OutOfMemoryError(message);
  throw std::runtime_error(message);
}

}  // namespace focusops::ops
