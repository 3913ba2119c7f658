pagedkv_add_suite(record_suite fuzzer.cpp save_test.cpp tiers_test.cpp)
pagedkv_add_test(record_tests $<TARGET_OBJECTS:record_suite>)

# The target record_fuzzer, built only on request. Clang instruments the reader and the page
# tables, and the rest comes from the library's objects, without CUDA and whatever the kind of
# library.
find_program(PAGEDKV_CLANG clang++)
if(PAGEDKV_CLANG)
  set(src ${PROJECT_SOURCE_DIR}/src)
  set(flags -std=c++20 -O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer,address,undefined
            -fno-sanitize=vptr -fno-sanitize-recover=all)
  list(TRANSFORM PAGEDKV_HEADER_DIRS PREPEND -idirafter OUTPUT_VARIABLE libraries)
  set(objects "")
  foreach(source IN ITEMS ${CMAKE_CURRENT_SOURCE_DIR}/fuzzer ${src}/store/record/record
          ${src}/store/record/safetensors ${src}/tiers/identity ${src}/tiers/saved/saved_sequence
          ${src}/tiers/transfer ${src}/pages/pending_load ${src}/pages/prefix_index)
    cmake_path(GET source FILENAME name)
    list(APPEND objects ${name}.o)
    add_custom_command(OUTPUT ${name}.o DEPENDS ${source}.cpp DEPFILE ${name}.d
      COMMAND ${PAGEDKV_CLANG} ${flags} ${libraries} -I${src} -I${PROJECT_SOURCE_DIR}/include
              -I${PROJECT_SOURCE_DIR}/tests -MD -c ${source}.cpp -o ${name}.o)
  endforeach()
  add_library(fuzzer_rest STATIC EXCLUDE_FROM_ALL
              $<TARGET_OBJECTS:pagedkv_objects> ${src}/backend/cuda/absent.cpp)
  target_link_libraries(fuzzer_rest PRIVATE pagedkv_settings)
  set_target_properties(fuzzer_rest PROPERTIES
    POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)
  add_custom_command(OUTPUT fuzz_records DEPENDS ${objects} fuzzer_rest
    COMMAND ${PAGEDKV_CLANG} ${flags} ${objects} $<TARGET_FILE:fuzzer_rest> -o fuzz_records)
  add_custom_target(record_fuzzer DEPENDS fuzz_records)
endif()
