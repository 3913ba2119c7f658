# A ggml back end that computes llama.cpp's flash attention with pagedkv. See docs/llama-cpp.md.
cmake_minimum_required(VERSION 3.25)
project(ggml-pagedkv LANGUAGES C CXX)

# ggml's interface for back ends is private and changes often, so no installed package will do.
set(LLAMA_CPP_DIR "" CACHE PATH "The source tree that your llama.cpp was built from")
if(NOT IS_ABSOLUTE "${LLAMA_CPP_DIR}" OR NOT EXISTS "${LLAMA_CPP_DIR}/ggml/src/ggml-backend-impl.h")
  message(FATAL_ERROR "LLAMA_CPP_DIR is '${LLAMA_CPP_DIR}'. Set it to the absolute path of the "
                      "source tree that your llama.cpp was built from, which has a folder ggml.")
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)

block()
  set(BUILD_SHARED_LIBS OFF)
  set(PAGEDKV_CORE_ONLY ON)
  set(PAGEDKV_CUDA OFF)
  add_subdirectory(../.. pagedkv EXCLUDE_FROM_ALL)
endblock()

# These libraries are built only to be linked against. At run time the host's take their place.
block()
  set(BUILD_SHARED_LIBS ON)
  foreach(backend IN ITEMS CPU BLAS METAL OPENMP)
    set(GGML_${backend} OFF)
  endforeach()
  set(CMAKE_C_FLAGS_RELEASE "")
  set(CMAKE_CXX_FLAGS_RELEASE "")
  add_subdirectory(${LLAMA_CPP_DIR}/ggml ggml EXCLUDE_FROM_ALL SYSTEM)
endblock()
get_directory_property(version DIRECTORY ${LLAMA_CPP_DIR}/ggml DEFINITION GGML_VERSION)
get_directory_property(commit DIRECTORY ${LLAMA_CPP_DIR}/ggml DEFINITION GGML_BUILD_COMMIT)

add_library(ggml-pagedkv MODULE backend.cpp cell_order.cpp flash_attention.cpp ggml_cpu.cpp
            host_check.cpp mask_plans.cpp mask_ranges.cpp status_log.cpp)
target_link_libraries(ggml-pagedkv PRIVATE pagedkv::pagedkv ggml)
target_include_directories(ggml-pagedkv SYSTEM PRIVATE ${LLAMA_CPP_DIR}/ggml/src)
target_compile_options(ggml-pagedkv PRIVATE -Wall -Wextra -Wshadow
                       $<$<BOOL:${PAGEDKV_WERROR}>:-Werror>)
set_source_files_properties(host_check.cpp PROPERTIES COMPILE_DEFINITIONS
  "BUILT_FOR_VERSION=\"${version}\";BUILT_FOR_COMMIT=\"${commit}\"")
set_target_properties(ggml-pagedkv PROPERTIES
  SKIP_BUILD_RPATH ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
if(LINUX)
  # A host that has another pagedkv loaded must not mix the two.
  target_link_options(ggml-pagedkv PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
endif()
