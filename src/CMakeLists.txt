# What every part of the library is compiled with.
add_library(pagedkv_settings INTERFACE)
target_compile_features(pagedkv_settings INTERFACE cxx_std_20)
target_include_directories(pagedkv_settings
  INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD ${PAGEDKV_UNITY_BUILD})

# Everything but CUDA, which the tests also link in an emulated form.
add_library(pagedkv_objects OBJECT)
set_target_properties(pagedkv_objects PROPERTIES UNITY_BUILD_MODE GROUP)
target_compile_definitions(pagedkv_objects PRIVATE PAGEDKV_VERSION="${PROJECT_VERSION}")
# Downloaded headers come first, since a system's folder may also hold a version that was too old.
get_property(downloaded GLOBAL PROPERTY pagedkv_downloaded_headers)
target_include_directories(pagedkv_objects SYSTEM PRIVATE
  ${downloaded} ${PAGEDKV_HWY_HEADERS} ${PAGEDKV_HEADER_DIRS})
target_link_libraries(pagedkv_objects PRIVATE pagedkv_settings Threads::Threads ${PAGEDKV_LIBRARIES})

add_library(pagedkv $<TARGET_OBJECTS:pagedkv_objects>)
add_library(pagedkv::pagedkv ALIAS pagedkv)
target_compile_features(pagedkv PUBLIC cxx_std_20)
target_include_directories(pagedkv PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(pagedkv PRIVATE Threads::Threads)
pagedkv_link_dependencies(pagedkv)
# Options structs may grow in a minor release, which C++ callers must be compiled again for.
set_target_properties(pagedkv PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(BUILD_SHARED_LIBS AND LINUX)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(pagedkv PRIVATE LINKER:--version-script=${exports})
  set_target_properties(pagedkv PROPERTIES LINK_DEPENDS ${exports})
endif()

# Adds files of the calling folder. A unity build compiles each folder's files as one.
function(pagedkv_add_sources)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  target_sources(pagedkv_objects PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY pagedkv_objects
                              PROPERTIES UNITY_GROUP ${folder})
endfunction()

set(folders base platform model plan pages backend store tiers cache ops c)
if(PAGEDKV_CORE_ONLY)
  list(REMOVE_ITEM folders store c)
endif()
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
