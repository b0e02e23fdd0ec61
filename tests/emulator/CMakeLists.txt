# The CUDA kernels, launchers and bindings, compiled as plain C++ and registered for CPU tensors.
list(TRANSFORM cuda_kernels PREPEND ${PROJECT_SOURCE_DIR}/)
list(TRANSFORM cuda_bindings PREPEND ${PROJECT_SOURCE_DIR}/)
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
include_directories(BEFORE .)
add_compile_options(-Wno-unknown-pragmas)

add_library(scheduler OBJECT scheduler.cpp)
target_compile_options(scheduler PRIVATE -fno-sanitize=all -fcf-protection=none -O2)

add_library(emulated MODULE ${cuda_kernels} ${cuda_bindings} launch_context.cpp)
target_compile_definitions(emulated PRIVATE FOCUSOPS_CUDA_KEY=CPU)
target_link_libraries(emulated PRIVATE scheduler stable_torch)

foreach(program faults device_checks)
  add_executable(${program} ${program}.cpp ${PROJECT_SOURCE_DIR}/csrc/cuda/device.cu)
  target_link_libraries(${program} PRIVATE scheduler)
endforeach()

set_target_properties(emulated faults device_checks PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
