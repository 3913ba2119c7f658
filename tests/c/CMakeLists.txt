enable_language(C)

pagedkv_add_test(c_tests
  arguments_test.cpp
  attention_test.cpp
  binary_interface.c
  cache_test.cpp
  cpp_interface_test.cpp
  fixtures.cpp
  hosts_test.cpp
  ops_test.cpp
)
set_target_properties(c_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_definitions(c_tests PRIVATE PAGEDKV_TEST_VALKEY=$<BOOL:${PAGEDKV_HAS_VALKEY}>)
set_source_files_properties(binary_interface.c PROPERTIES COMPILE_OPTIONS
  "-pedantic-errors;-Werror;-Wstrict-prototypes")
# It must see the public headers alone.
set_source_files_properties(cpp_interface_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The headers alone, as the oldest C++ that DLPack's allows.
file(CONFIGURE OUTPUT header.cpp CONTENT "#include <pagedkv/pagedkv_c.h>\n#include <pagedkv/ops_c.h>\n")
add_library(c_header_as_cpp11 OBJECT ${CMAKE_CURRENT_BINARY_DIR}/header.cpp)
target_include_directories(c_header_as_cpp11 PRIVATE
  $<TARGET_PROPERTY:pagedkv,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(c_header_as_cpp11 PRIVATE -std=c++11 -pedantic-errors -Werror)
add_dependencies(c_tests c_header_as_cpp11)

add_test(NAME c_coverage COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/coverage.cmake)
