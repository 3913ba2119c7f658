# Downloads all that a build may need, for an sdist or for a machine without a network:
#   cmake -DPAGEDKV_DEPS_DIR=FOLDER [-DPAGEDKV_BUILD_TESTS=ON] -P cmake/Gather.cmake
cmake_minimum_required(VERSION 3.25)
if(NOT PAGEDKV_DEPS_DIR)
  message(FATAL_ERROR "Name the folder to fill, with -DPAGEDKV_DEPS_DIR=FOLDER before -P.")
endif()
cmake_path(ABSOLUTE_PATH PAGEDKV_DEPS_DIR)
include(${CMAKE_CURRENT_LIST_DIR}/Fetch.cmake)

set(names highway json xxhash libmd dlpack cli11 rapidjson hiredis)
if(PAGEDKV_BUILD_TESTS)
  list(APPEND names googletest)
endif()
set(PAGEDKV_GATHERED "")
foreach(name IN LISTS names)
  pagedkv_fetch_required(folder ${name})
  list(APPEND PAGEDKV_GATHERED ${folder})
endforeach()
