# What `cmake --install` and the wheel hold, besides the command and the Python module.
# Paths within an installation are relative, so it can be moved.
include(CMakePackageConfigHelpers)

set(with_cuda FALSE)
if(PAGEDKV_HAS_CUDA)
  set(with_cuda TRUE)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
  pagedkv_credit(cuda-runtime ${cuda_root}/include ${cuda_root}/EULA.txt
                 ${cuda_root}/dist-info/nvidia_cuda_runtime-*/licenses/*)
endif()

# A fetched hiredis goes along, in a folder where it cannot hide the system's from other programs.
set(with_hiredis FALSE)
if(PAGEDKV_VALKEY)
  set(with_hiredis TRUE)
  get_target_property(hiredis pagedkv_hiredis IMPORTED_LOCATION)
  set(link_hiredis ${hiredis})
endif()
if(PAGEDKV_HIREDIS_FETCHED)
  set(soname libhiredis.so.1)
  if(APPLE)
    set(soname libhiredis.1.dylib)
  endif()
  file(REAL_PATH ${hiredis} real)
  if(SKBUILD)
    install(FILES ${real} DESTINATION pagedkv/lib RENAME ${soname} COMPONENT python)
  else()
    install(FILES ${real} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pagedkv RENAME ${soname})
    set(hiredis ${CMAKE_INSTALL_LIBDIR}/pagedkv/${soname})
    set(link_hiredis "-L\${libdir}/pagedkv -l:${soname} -Wl,-rpath,\${libdir}/pagedkv")
    set_property(TARGET pagedkv APPEND PROPERTY INSTALL_RPATH ${PAGEDKV_ORIGIN}/pagedkv)
  endif()
endif()
if(SKBUILD)
  return()
endif()

set(with_tls FALSE)
if(PAGEDKV_VALKEY AND PAGEDKV_HAS_TLS)
  set(with_tls TRUE)
endif()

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
  set(needs ${link_hiredis})
  if(with_tls)
    cmake_path(GET OPENSSL_SSL_LIBRARY PARENT_PATH openssl_libraries)
    list(APPEND needs -L${openssl_libraries} -lssl -lcrypto)
  endif()
  if(with_cuda)
    cmake_path(GET CUDA_cudart_static_LIBRARY PARENT_PATH cuda_libraries)
    list(APPEND needs -L${cuda_libraries} -lcudart_static -ldl -lrt)
  endif()
  list(APPEND needs ${runtime} -pthread)
  list(JOIN needs " " needs)
endif()

install(TARGETS pagedkv EXPORT pagedkv INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/pagedkv TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/licenses/pagedkv)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/pagedkv)
install(EXPORT pagedkv NAMESPACE pagedkv:: FILE pagedkvTargets.cmake DESTINATION ${package})
if(NOT with_hiredis)
  set(hiredis none)  # PATH_VARS takes no empty one.
endif()
configure_package_config_file(cmake/pagedkvConfig.cmake.in package/pagedkvConfig.cmake
                              INSTALL_DESTINATION ${package} PATH_VARS hiredis)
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

if(type STREQUAL "SHARED_LIBRARY" AND LINUX)
  include(${CMAKE_CURRENT_LIST_DIR}/OldSoname.cmake)
endif()
