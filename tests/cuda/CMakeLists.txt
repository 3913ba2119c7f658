pagedkv_add_test(no_gpu_test no_gpu_test.cpp)

find_program(PAGEDKV_NVCC nvcc HINTS ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
cmake_path(GET PAGEDKV_NVCC PARENT_PATH nvcc_folder)
function(pagedkv_require_cuda_12 result folder)
  file(STRINGS ${folder}/cuda_runtime_api.h version REGEX "^#define +CUDART_VERSION +[0-9]+")
  if(NOT version MATCHES "([0-9]+)" OR CMAKE_MATCH_1 LESS 12000)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_path(PAGEDKV_CUDA_INCLUDE_DIR cuda_fp8.h VALIDATOR pagedkv_require_cuda_12
  HINTS ${CUDAToolkit_INCLUDE_DIRS} ${nvcc_folder}/.. ENV CUDA_PATH
  PATH_SUFFIXES targets/x86_64-linux/include include  # As CMake names it, for ccache.
  DOC "The CUDA toolkit's headers, for the emulated tests")
if(NOT PAGEDKV_CUDA_INCLUDE_DIR OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux"
   OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(reason "The emulated CUDA tests need the headers of CUDA 12 or later and Linux on x86-64")
  message(STATUS "${reason}: skipped")
  add_test(NAME cuda_emulated COMMAND ${CMAKE_COMMAND} -E echo "${reason}")
  set_tests_properties(cuda_emulated PROPERTIES LABELS cuda-emulated SKIP_REGULAR_EXPRESSION need)
  return()
endif()

add_library(pagedkv_cuda_headers INTERFACE)
target_include_directories(pagedkv_cuda_headers SYSTEM INTERFACE ${PAGEDKV_CUDA_INCLUDE_DIR})

# A Python module links these, in a process that may have the real runtime too.
block()
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
  add_subdirectory(shim)

  # The whole library, with the unchanged sources of its CUDA back end running on the shim.
  get_target_property(host_sources pagedkv PAGEDKV_CUDA_HOST_SOURCES)
  get_target_property(kernel_sources pagedkv PAGEDKV_CUDA_KERNEL_SOURCES)
  add_library(pagedkv_emulated STATIC $<TARGET_OBJECTS:pagedkv_objects> ${host_sources})
  set_target_properties(pagedkv_emulated PROPERTIES
    UNITY_BUILD ${PAGEDKV_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${host_sources} PROPERTIES UNITY_GROUP backend_cuda)
  pagedkv_emulate_kernels(pagedkv_emulated ${kernel_sources})
endblock()
target_include_directories(pagedkv_emulated
  PUBLIC ${PROJECT_SOURCE_DIR}/include INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(pagedkv_emulated PUBLIC pagedkv_cuda_shim PRIVATE pagedkv_settings)
pagedkv_link_dependencies(pagedkv_emulated)

pagedkv_add_suite(on_gpu on_gpu.cpp)
target_link_libraries(on_gpu PRIVATE pagedkv_cuda_headers)

option(PAGEDKV_GPU_TESTS "Build the CUDA tests for a real GPU too, as the target gpu_tests" OFF)
if(PAGEDKV_GPU_TESTS AND NOT PAGEDKV_HAS_CUDA)
  message(FATAL_ERROR "PAGEDKV_GPU_TESTS needs a build with CUDA")
endif()
add_custom_target(gpu_tests)
add_custom_target(emulated_tests)

# pagedkv_add_cuda_test(NAME SOURCE... [FILTER PATTERN] [EMULATED_FILTER PATTERN]) makes the tests
# NAME_emulated and NAME_gpu. The patterns are GoogleTest's.
function(pagedkv_add_cuda_test name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "FILTER;EMULATED_FILTER" "")
  if(NOT given_FILTER)
    set(given_FILTER *)
  endif()
  if(NOT given_EMULATED_FILTER)
    set(given_EMULATED_FILTER ${given_FILTER})
  endif()
  set(sources ${given_UNPARSED_ARGUMENTS})
  macro(add_variant target filter label group)
    add_executable(${target} ${sources})
    target_link_libraries(${target} PRIVATE on_gpu test_support ${ARGN})
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
    add_test(NAME ${target} COMMAND ${target} --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(${target} PROPERTIES LABELS ${label}
                         SKIP_REGULAR_EXPRESSION "There is no GPU")
    add_dependencies(${group} ${target})
  endmacro()
  add_variant(${name}_emulated ${given_EMULATED_FILTER} cuda-emulated emulated_tests
              pagedkv_emulated)
  target_compile_definitions(${name}_emulated PRIVATE PAGEDKV_EMULATED)
  if(PAGEDKV_GPU_TESTS)
    add_variant(${name}_gpu ${given_FILTER} cuda gpu_tests pagedkv::pagedkv CUDA::cudart_static)
  endif()
endfunction()

# The formats' tests give float32 tensors of their own, so the second set of kernels adds nothing.
set(same_twice *Rows*/tensor_cores *Integer*/tensor_cores *Magnitude/tensor_cores
               *.StoredValues*/tensor_cores *.OneBad*/tensor_cores *.Merging*/tensor_cores)
list(JOIN same_twice : same_twice)
pagedkv_add_cuda_test(kernels $<TARGET_OBJECTS:kernel_suite> FILTER -${same_twice})

# A GPU has no spill, and CUDA does not survive a fork.
set(not_on_gpu *Spill*:Save.Killed*:Tiers.LeaveAForkedChild*)
# These repeat the page bookkeeping or the reading of a record many thousand times.
set(too_long Of/TightPool.Twenty*:Of/TightPool.*/1:Of/TightPool.*/2:Load.Survives*:Load.Notices*)
pagedkv_add_cuda_test(cache $<TARGET_OBJECTS:cache_suite> $<TARGET_OBJECTS:record_suite>
  FILTER -${not_on_gpu} EMULATED_FILTER -${not_on_gpu}:${too_long}:Tiers.GiveOnlyRight*)

pagedkv_add_cuda_test(backend capture_test.cpp records_test.cpp streams_test.cpp
  tensor_cores_test.cpp)
# The tests of schedules and views call what a shared library does not export.
target_sources(backend_emulated PRIVATE runtime_test.cpp schedule_test.cpp views_test.cpp)
target_include_directories(backend_emulated PRIVATE ${PROJECT_SOURCE_DIR}/src)

add_subdirectory(ops)

pagedkv_add_cuda_test(instructions)
pagedkv_emulate_kernels(instructions_emulated guards_test.cu instructions_test.cu)
target_link_libraries(instructions_emulated PRIVATE pagedkv_settings)
if(PAGEDKV_GPU_TESTS)
  # A source has one language in a directory, and there it is C++.
  file(CONFIGURE OUTPUT instructions.cu CONTENT "#include \"cuda/instructions_test.cu\"\n")
  target_sources(instructions_gpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/instructions.cu)
  target_link_libraries(instructions_gpu PRIVATE pagedkv_settings)
  target_compile_options(instructions_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  set_target_properties(instructions_gpu PROPERTIES CUDA_STANDARD 20)
endif()
