# Finds nvcc and adds the CUDA kernels to _C. tests/emulator compiles the same source lists.
set(cuda_kernels csrc/cuda/device.cu csrc/cuda/box_iou.cu csrc/cuda/box_voting.cu
  csrc/cuda/spd_conv.cu csrc/cuda/conv_epilogue.cu
  csrc/cuda/postprocess.cu csrc/cuda/nms.cu)
set(cuda_bindings csrc/ops/cuda/box_iou.cpp csrc/ops/cuda/box_voting.cpp
  csrc/ops/cuda/spd_conv.cpp
  csrc/ops/cuda/postprocess.cpp csrc/ops/cuda/nms.cpp)

if(FOCUSOPS_CUDA AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(nvcc)
    set(ENV{CUDACXX} ${nvcc})
  endif()
endif()
if(FOCUSOPS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(FOCUSOPS_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(FOCUSOPS_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(default_architectures ON)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "focusops needs nvcc 12 or later, found ${CMAKE_CUDA_COMPILER_VERSION}. "
      "Set CUDACXX to a newer one, or FOCUSOPS_CUDA=OFF for a CPU-only build.")
  endif()
  if(default_architectures)
    # sm_80 code also runs on sm_86 and sm_89. A number without a suffix adds PTX, which the driver
    # compiles for other GPUs: compute_80 for Jetson Orin (sm_87), and compute_90 for newer ones.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
    endif()
  endif()
  if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
  # wgmma requires sm_90a, whose PTX no other GPU can use.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90-real;90-virtual")
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")
  add_library(kernels_cuda STATIC ${cuda_kernels})
  set_target_properties(kernels_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(kernels_cuda PRIVATE --fmad=false --expt-relaxed-constexpr)
  target_sources(ops PRIVATE csrc/ops/cuda/launch_context.cpp ${cuda_bindings})
  target_link_libraries(_C PRIVATE kernels_cuda ${CMAKE_DL_LIBS})
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_C PRIVATE
    FOCUSOPS_CUDA_BUILD="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
endif()
