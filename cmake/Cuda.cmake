# Sets PAGEDKV_HAS_CUDA, and enables the language if so.
set(default_cuda AUTO)
if(DEFINED ENV{PAGEDKV_CUDA})
  set(default_cuda $ENV{PAGEDKV_CUDA})
elseif(CMAKE_CROSSCOMPILING OR PAGEDKV_SANITIZE)
  set(default_cuda OFF)
elseif(NOT PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CUDA_COMPILER_LOADED)
  set(default_cuda OFF)  # A language cannot be enabled for a subdirectory alone.
endif()
set(PAGEDKV_CUDA ${default_cuda} CACHE STRING "Build for CUDA: ON, OFF, or AUTO if nvcc can")

# Sets `result` to why nvcc cannot build the back end, or to nothing. Enabling the language would
# find that out too, but its failure is fatal and it cannot be undone.
function(pagedkv_find_cuda_obstacle result)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
  if(NOT nvcc AND DEFINED ENV{CUDACXX})
    separate_arguments(nvcc NATIVE_COMMAND PROGRAM SEPARATE_ARGS "$ENV{CUDACXX}")
  elseif(NOT nvcc)
    unset(nvcc)
    find_program(nvcc nvcc PATHS $ENV{CUDA_PATH}/bin NO_CMAKE_SYSTEM_PATH NO_CACHE)
  endif()
  if(NOT nvcc)
    set(${result} "nvcc is not on PATH." PARENT_SCOPE)
    return()
  endif()
  set(host "${CMAKE_CUDA_HOST_COMPILER}")
  if(NOT host)
    set(host "$ENV{CUDAHOSTCXX}")
  endif()
  list(TRANSFORM host PREPEND -ccbin=)
  separate_arguments(flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/cuda_probe)
  file(WRITE ${probe}.cu [[
    #include <span>
    static_assert(__CUDACC_VER_MAJOR__ >= 12, "nvcc is too old");
    __global__ void kernel() {}
    int main() { kernel<<<1, 1>>>(); }
  ]])
  execute_process(COMMAND ${nvcc} ${host} ${flags} -std=c++20 -arch=sm_80 ${probe}.cu -o ${probe}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(${result} "" PARENT_SCOPE)
  if(failed)
    set(${result} "it needs nvcc 12 or later, with a host compiler that nvcc supports. \
${nvcc} could not build a C++20 program:\n${output}" PARENT_SCOPE)
  endif()
endfunction()

set(PAGEDKV_HAS_CUDA FALSE)
if(NOT PAGEDKV_CUDA)
  return()
endif()
if(NOT PAGEDKV_NVCC_WORKS)
  pagedkv_find_cuda_obstacle(obstacle)
  if(obstacle)
    pagedkv_leave_out("the CUDA back end" PAGEDKV_CUDA "${obstacle}")
    return()
  endif()
  set(PAGEDKV_NVCC_WORKS TRUE CACHE INTERNAL "")
endif()

set(PAGEDKV_HAS_CUDA TRUE)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # Later chips compile the PTX of the last.
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Before 3.25.2, CMake falls back to C++17.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
