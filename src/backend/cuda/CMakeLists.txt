set(host_sources
  attention/fixed_plan.cpp
  attention/launcher.cpp
  attention/schedule.cpp
  attention/tiling.cpp
  attention/workspace.cpp
  cache/cuda_backend.cpp
  cache/gpu_cache.cpp
  cache/runner.cpp
  layout.cpp
  ops/attention.cpp
  ops/fault.cpp
  ops/operators.cpp
  ops/state.cpp
  ops/tiling.cpp
  runtime/api.cpp
  runtime/graph_holds.cpp
  runtime/timeline.cpp
  runtime/turns.cpp
  runtime/uploads.cpp
)
set(kernel_sources
  attention/parts.cu
  attention/plain.cu
  attention/tensor_cores_bfloat16.cu
  attention/tensor_cores_codes.cu
  attention/tensor_cores_float16.cu
  cache/pages.cu
  ops/merge.cu
  ops/move.cu
  ops/write.cu
)
set(hopper_source ${CMAKE_CURRENT_SOURCE_DIR}/attention/warpgroups.cu)
list(TRANSFORM host_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
# The tests compile the same files for the CPU.
set_target_properties(pagedkv PROPERTIES
  PAGEDKV_CUDA_HOST_SOURCES "${host_sources}"
  PAGEDKV_CUDA_KERNEL_SOURCES "${kernel_sources};${hopper_source}")

if(PAGEDKV_HAS_CUDA)
  add_library(pagedkv_cuda OBJECT ${host_sources} ${kernel_sources})
  # The kernels stay apart, so that they compile in parallel.
  set_target_properties(pagedkv_cuda PROPERTIES UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${host_sources} PROPERTIES UNITY_GROUP backend_cuda)
  # Only sm_90a has wgmma, and code for it runs on no other chip. So that kernel is built for it
  # alone, whatever the other kernels are built for.
  add_library(pagedkv_hopper OBJECT ${hopper_source})
  set_target_properties(pagedkv_hopper PROPERTIES CUDA_ARCHITECTURES OFF UNITY_BUILD OFF)
  target_compile_options(pagedkv_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(pagedkv_hopper PRIVATE pagedkv_settings)
  target_sources(pagedkv PRIVATE $<TARGET_OBJECTS:pagedkv_hopper>)
  foreach(target IN ITEMS pagedkv_cuda pagedkv_hopper)
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=--warn-on-spills>)
    target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  endforeach()
  # The static runtime opens the driver on first use, so the library loads without one.
  target_link_libraries(pagedkv PRIVATE CUDA::cudart_static)
else()
  add_library(pagedkv_cuda OBJECT absent.cpp)
endif()
target_link_libraries(pagedkv_cuda PRIVATE pagedkv_settings)
target_sources(pagedkv PRIVATE $<TARGET_OBJECTS:pagedkv_cuda>)
