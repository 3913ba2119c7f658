# Included after pagedkv's project() in each copy of the sources that CI builds, so that ccache has
# the objects already. Seen from a build folder directly inside the copy, every path is then the
# same as from the checkout's own.
set(PAGEDKV_DEPS_DIR ${PROJECT_SOURCE_DIR}/.deps CACHE PATH "")
if(EXISTS ${PROJECT_SOURCE_DIR}/third_party)
  file(COPY ${PROJECT_SOURCE_DIR}/third_party/ DESTINATION ${PAGEDKV_DEPS_DIR})
endif()
# Generated headers and unity files then lie in the same place when pagedkv is a subdirectory too.
set(PROJECT_BINARY_DIR ${CMAKE_BINARY_DIR})
set(launcher env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ccache)
if(CMAKE_GENERATOR MATCHES Makefiles)
  if(NOT PROJECT_IS_TOP_LEVEL)  # The parent's build folder may lie at any depth.
    set(PROJECT_BINARY_DIR ${PROJECT_SOURCE_DIR}/build-subdirectory)
  endif()
  list(PREPEND launcher ${CMAKE_CURRENT_LIST_DIR}/compile-in ${PROJECT_BINARY_DIR})
endif()
foreach(language IN ITEMS CXX CUDA)
  set(CMAKE_${language}_COMPILER_LAUNCHER ${launcher})
endforeach()

if(SKBUILD_STATE STREQUAL "wheel")
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import sys, nanobind; print('python%d.%d;' % sys.version_info[:2] + nanobind.__path__[0])"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT found python package)
  cmake_path(GET package PARENT_PATH isolated)
  set(site ${PROJECT_SOURCE_DIR}/.venv/lib/${python}/site-packages)
  file(GLOB copied ${isolated}/nanobind ${isolated}/nanobind-*.dist-info)
  file(COPY ${copied} DESTINATION ${site})
  set(nanobind_DIR ${site}/nanobind/cmake CACHE PATH "" FORCE)
endif()
