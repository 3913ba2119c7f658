include(${PROJECT_SOURCE_DIR}/cmake/Fuzzer.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/GTest.cmake)

# Each target's files are compiled as one, so their private names must differ.
set(CMAKE_UNITY_BUILD ${PAGEDKV_UNITY_BUILD})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# The checker of the bookkeeping's invariants, which the library itself leaves out.
add_library(invariant_checker STATIC
  ${PROJECT_SOURCE_DIR}/src/pages/invariants.cpp
  support/invariants.cpp
)
target_include_directories(invariant_checker PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(invariant_checker PRIVATE pagedkv_settings GTest::gtest)

# It names no library and no device. Each program links its own.
add_library(test_support STATIC
  cache/setups.cpp
  support/encodings.cpp
  support/harness.cpp
  support/model.cpp
  support/numbers.cpp
  support/tensor.cpp
)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
  $<TARGET_PROPERTY:pagedkv,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_features(test_support PUBLIC cxx_std_20)
target_link_libraries(test_support PUBLIC invariant_checker GTest::gtest_main Threads::Threads)

# pagedkv_add_suite(NAME SOURCE...): tests that are compiled once and linked for each device.
function(pagedkv_add_suite name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  # Some tests look at what no public call shows, or make file calls fail.
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # The time goes into the library and the model. Optimising the tests only slows the build.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

pagedkv_add_suite(on_cpu support/on_cpu.cpp)

function(pagedkv_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE on_cpu test_support pagedkv::pagedkv)
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

pagedkv_add_suite(kernel_suite
  kernels/attention_test.cpp
  kernels/formats_test.cpp
  kernels/kernels.cpp
  kernels/normalization_test.cpp
  kernels/patterns_test.cpp
  kernels/shapes_test.cpp
  kernels/splitting_test.cpp
)
pagedkv_add_suite(cpu_kernel_suite
  kernels/balance_test.cpp
  kernels/cpu_test.cpp
  kernels/decode_test.cpp
  kernels/lookahead_test.cpp
  kernels/rows_test.cpp
  kernels/views_test.cpp
  ops/attention_test.cpp
  ops/ops_test.cpp
)
# It has a helper of the same name as its neighbour's.
set_source_files_properties(ops/ops_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
pagedkv_add_test(kernel_tests $<TARGET_OBJECTS:kernel_suite> $<TARGET_OBJECTS:cpu_kernel_suite>)
option(PAGEDKV_EMULATE_AVX512 "Also run the kernel tests on an emulation of AVX-512" OFF)
if(PAGEDKV_EMULATE_AVX512)
  add_subdirectory(avx512)
endif()

pagedkv_add_suite(cache_suite
  cache/bidirectional_test.cpp
  cache/chunk_test.cpp
  cache/compaction_test.cpp
  cache/random_test.cpp
  cache/reuse_test.cpp
  cache/rewind_test.cpp
  cache/scenarios_test.cpp
)
pagedkv_add_test(cache_tests $<TARGET_OBJECTS:cache_suite>
  cache/errors_test.cpp
  cache/eviction_test.cpp
  cache/invariants_test.cpp
  cache/lifetime_test.cpp
  cache/limits_test.cpp
  cache/memory_test.cpp
  cache/spill_test.cpp
  cache/unlocked_test.cpp
)
# For the file calls that tests can make fail, and the bookkeeping that they corrupt.
target_include_directories(cache_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)

pagedkv_add_test(heap_tests cache/heap_test.cpp)
pagedkv_add_test(store_tests store/directory_test.cpp)
target_include_directories(store_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_subdirectory(records)
if(TARGET pagedkv_command)
  add_subdirectory(replay)
endif()
add_subdirectory(c)

# Without test_support, so that a build for ThreadSanitizer has little else to compile.
add_executable(stress_test cache/stress_test.cpp)
target_link_libraries(stress_test
  PRIVATE invariant_checker pagedkv::pagedkv GTest::gtest_main Threads::Threads)
# For the thread pool.
target_include_directories(stress_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(stress_test PRIVATE -O0)
add_test(NAME stress_test COMMAND stress_test --gtest_brief=1)
add_subdirectory(cuda)
if(TARGET _core AND TARGET pagedkv_emulated)
  add_subdirectory(python/devices)
endif()
