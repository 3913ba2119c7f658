# What `cmake --install` and the wheel hold, besides the command and the Python module.
# Paths within an installation are relative, so it can be moved.
include(CMakePackageConfigHelpers)

if(PAGEDKV_HAS_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
  pagedkv_credit(cuda-runtime ${cuda_root}/include ../EULA.txt
                 ../dist-info/nvidia_cuda_runtime-*/licenses/*)
endif()

if(SKBUILD)
  return()
endif()

# The system's libraries that were found by path: their targets, and their files.
set(system_targets "")
set(system_files "")
foreach(target IN LISTS PAGEDKV_LIBRARIES)
  get_target_property(file ${target} IMPORTED_LOCATION)
  if(file AND target MATCHES "^pagedkv_")
    list(APPEND system_targets ${target})
    list(APPEND system_files ${file})
  endif()
endforeach()

# A C program's linker does not add the C++ runtime by itself.
get_target_property(type pagedkv TYPE)
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|c\\+\\+abi|m)$")
list(REMOVE_DUPLICATES runtime)
set(needs "")
if(type STREQUAL "STATIC_LIBRARY")
  foreach(library IN LISTS runtime)
    target_link_libraries(pagedkv INTERFACE $<INSTALL_INTERFACE:$<$<LINK_LANGUAGE:C>:${library}>>)
  endforeach()
  # Not under Libs.private: there is no shared library beside this one to link without them.
  list(TRANSFORM runtime PREPEND -l)
  set(needs ${system_files})
  if(PAGEDKV_HAS_TLS)
    cmake_path(GET OPENSSL_SSL_LIBRARY PARENT_PATH openssl_libraries)
    list(APPEND needs -L${openssl_libraries} -lssl -lcrypto)
  endif()
  if(PAGEDKV_HAS_CUDA)
    cmake_path(GET CUDA_cudart_static_LIBRARY PARENT_PATH cuda_libraries)
    list(APPEND needs -L${cuda_libraries} -lcudart_static -ldl -lrt)
  endif()
  list(APPEND needs ${runtime} -pthread)
  list(JOIN needs " " needs)
endif()

install(TARGETS pagedkv EXPORT pagedkv INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
set(left_out "")
if(PAGEDKV_CORE_ONLY)
  set(left_out PATTERN *_c.h EXCLUDE)
endif()
install(DIRECTORY include/pagedkv TYPE INCLUDE ${left_out})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/licenses/pagedkv)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/pagedkv)
install(EXPORT pagedkv NAMESPACE pagedkv:: FILE pagedkvTargets.cmake DESTINATION ${package})
configure_package_config_file(cmake/pagedkvConfig.cmake.in package/pagedkvConfig.cmake
                              INSTALL_DESTINATION ${package})
write_basic_package_version_file(package/pagedkvConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/pagedkvConfig.cmake
              ${PROJECT_BINARY_DIR}/package/pagedkvConfigVersion.cmake DESTINATION ${package})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX
           BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE to_prefix)
set(prefix_variable "\${prefix}")
cmake_path(APPEND prefix_variable ${CMAKE_INSTALL_INCLUDEDIR} OUTPUT_VARIABLE includedir)
cmake_path(APPEND prefix_variable ${CMAKE_INSTALL_LIBDIR} OUTPUT_VARIABLE libdir)
configure_file(cmake/pagedkv.pc.in package/pagedkv.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/pagedkv.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(type STREQUAL "SHARED_LIBRARY" AND LINUX AND NOT PAGEDKV_CORE_ONLY)
  include(${CMAKE_CURRENT_LIST_DIR}/OldSoname.cmake)
endif()
