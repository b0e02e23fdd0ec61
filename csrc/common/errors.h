// Errors for invalid arguments that native code detects.
#pragma once

#include <sstream>
#include <stdexcept>

namespace focusops {

// Throws an error whose message is the concatenation of `parts`. The Python package recognizes the
// "focusops: " prefix and raises ValueError.
template <class... Parts>
[[noreturn]] void throw_invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  ((message << "focusops: ") << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace focusops
