# pagedkv_cuda_shim: a CUDA runtime and a GPU that run on the CPU.
set(on_fibers fiber.cpp grid.cpp instructions.cpp products.cpp)
add_library(pagedkv_cuda_shim STATIC
  ${on_fibers}
  api_devices.cpp
  api_graphs.cpp
  api_memory.cpp
  api_streams.cpp
  runtime_state.cpp
  allocations.cpp
  streams.cpp
)
# They tell the sanitizers what a GPU would do, and their own workings must not be seen.
set_source_files_properties(${on_fibers} allocations.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_compile_features(pagedkv_cuda_shim PUBLIC cxx_std_20)
target_link_libraries(pagedkv_cuda_shim PUBLIC pagedkv_cuda_headers Threads::Threads)

# Has the C++ compiler build the kernel sources given into `target`.
function(pagedkv_emulate_kernels target)
  set(shim ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_sources(${target} PRIVATE ${ARGN})
  set(options -include ${shim}/language.h -iquote ${shim} -fno-strict-aliasing -ffp-contract=off
              -Wno-unknown-pragmas)
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${options}")
endfunction()
