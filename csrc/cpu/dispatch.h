// Runtime selection among the instruction sets for which the CPU kernels are compiled.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel_table.h"

namespace focusops::cpu {

// Returns the instruction sets that this CPU supports, from slowest to fastest.
std::vector<std::string> get_supported_instruction_sets();

std::string get_instruction_set();

// Applies to all threads. Throws std::invalid_argument if this CPU does not support `name`.
void select_instruction_set(const std::string& name);

// Returns the kernels of the selected instruction set.
const KernelTable& get_kernel_table();

template <class T>
const BoxKernels<T>& get_box_kernels() {
  return get_kernel_table();
}

}  // namespace focusops::cpu
