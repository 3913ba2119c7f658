# The kernel tests on the AVX-512 kernels, for a CPU that has only AVX2. The kernels and Highway are
# compiled as they are, and the headers here put SIMDe in place of the instructions.
if(BUILD_SHARED_LIBS OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  message(FATAL_ERROR "PAGEDKV_EMULATE_AVX512 needs a static library for x86-64.")
endif()
pagedkv_fetch_required(simde simde)

get_target_property(kernels pagedkv_objects HIGHWAY_SOURCES)
add_library(avx512_kernels OBJECT ${kernels} cpu_features.cpp)
set_target_properties(avx512_kernels PROPERTIES UNITY_BUILD OFF)  # Highway's files stand alone.
target_include_directories(avx512_kernels BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(avx512_kernels SYSTEM PRIVATE ${PAGEDKV_HWY_HEADERS} ${simde}/include)
target_link_libraries(avx512_kernels PRIVATE pagedkv_settings)
target_compile_options(avx512_kernels PRIVATE -O1 -mavx2 -mfma -mf16c -mbmi -mbmi2)
# GCC 12 hoists SIMDe's constants out of loops, and then gives their stack slots to other values.
target_compile_options(avx512_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fstack-reuse=none>)

# These objects come before the library, so their definitions win over its own.
add_executable(avx512_tests $<TARGET_OBJECTS:avx512_kernels> $<TARGET_OBJECTS:kernel_suite>
                            $<TARGET_OBJECTS:cpu_kernel_suite>)
target_link_libraries(avx512_tests PRIVATE on_cpu test_support pagedkv::pagedkv)
target_link_options(avx512_tests PRIVATE LINKER:--allow-multiple-definition)

foreach(set IN ITEMS avx512 avx512vnni)
  add_test(NAME emulated_${set} COMMAND avx512_tests --gtest_brief=1 --gtest_filter=*/${set})
  # GoogleTest passes when its filter matches nothing.
  set_tests_properties(emulated_${set} PROPERTIES
    LABELS avx512 FAIL_REGULAR_EXPRESSION "PASSED  . 0 tests")
endforeach()
