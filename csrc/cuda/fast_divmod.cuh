// Integer division by a launch constant as a multiplication and a shift, because GPUs have no
// integer division instruction.
#pragma once

#include <cuda_runtime.h>

#include <bit>

#include "common/arithmetic.h"

namespace focusops::cuda {

// The divisor must be positive and the dividend non-negative. Both must fit an int.
class FastDivmod {
 public:
  struct Result {
    int quotient, remainder;
  };

  explicit FastDivmod(int64_t divisor)
      : divisor_(int(divisor)),
        shift_(31 + int(std::bit_width(uint64_t(divisor - 1)))),
        multiplier_(uint32_t(ceil_div(int64_t{1} << shift_, divisor))) {}

  __device__ int divisor() const { return divisor_; }

  __device__ Result divmod(int dividend) const {
    const int quotient = int(uint64_t{multiplier_} * uint32_t(dividend) >> shift_);
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  int divisor_, shift_;
  uint32_t multiplier_;
};

}  // namespace focusops::cuda
