# libFuzzer programs, which are built only on request and need Clang.
find_program(PAGEDKV_CLANG clang++)
if(PAGEDKV_CLANG)
  # The library's objects, without CUDA and whatever the kind of library.
  add_library(fuzzer_rest STATIC EXCLUDE_FROM_ALL
              $<TARGET_OBJECTS:pagedkv_objects> ${PROJECT_SOURCE_DIR}/src/backend/cuda/absent.cpp)
  target_link_libraries(fuzzer_rest PRIVATE pagedkv_settings)
  pagedkv_link_dependencies(fuzzer_rest)
  set_target_properties(fuzzer_rest PROPERTIES
    POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)
endif()

# pagedkv_add_fuzzer(TARGET PROGRAM SOURCE...): links the folder's fuzzer.cpp with these files of
# src, which are instrumented. The rest comes from fuzzer_rest.
function(pagedkv_add_fuzzer target program)
  if(NOT PAGEDKV_CLANG)
    return()
  endif()
  set(src ${PROJECT_SOURCE_DIR}/src)
  set(flags -std=c++20 -O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer,address,undefined
            -fno-sanitize=vptr -fno-sanitize-recover=all)
  list(TRANSFORM PAGEDKV_HEADER_DIRS PREPEND -idirafter OUTPUT_VARIABLE libraries)
  list(TRANSFORM ARGN PREPEND ${src}/ OUTPUT_VARIABLE sources)
  set(objects "")
  foreach(source IN LISTS sources ITEMS ${CMAKE_CURRENT_SOURCE_DIR}/fuzzer.cpp)
    cmake_path(GET source STEM name)
    list(APPEND objects ${name}.o)
    add_custom_command(OUTPUT ${name}.o DEPENDS ${source} DEPFILE ${name}.d
      COMMAND ${PAGEDKV_CLANG} ${flags} ${libraries} -I${src} -I${PROJECT_SOURCE_DIR}/include
              -I${PROJECT_SOURCE_DIR}/tests -MD -c ${source} -o ${name}.o)
  endforeach()
  get_target_property(system_libmd pagedkv_libmd IMPORTED_LOCATION)
  list(FILTER system_libmd EXCLUDE REGEX NOTFOUND)
  # An object of a unity build may hold an instrumented file's code again. The first copy is used.
  add_custom_command(OUTPUT ${program} DEPENDS ${objects} fuzzer_rest
    COMMAND ${PAGEDKV_CLANG} ${flags} ${objects} $<TARGET_FILE:fuzzer_rest> ${system_libmd}
            -Wl,--allow-multiple-definition -o ${program})
  add_custom_target(${target} DEPENDS ${program})
endfunction()
