pagedkv_add_sources(arguments.cpp boundary.cpp cache.cpp callbacks.cpp info.cpp ops.cpp
                    options.cpp sequence.cpp step.cpp tensors.cpp)
# This one names ValkeyStore. Joined with the others, it would make every C program need hiredis.
target_sources(pagedkv_objects PRIVATE store.cpp)

# The C header needs DLPack's. A copy goes along as pagedkv/dlpack.h, so that users need no more
# flags and their own copy is never hidden.
pagedkv_find_headers(found dlpack dlpack/dlpack.h OPTION PAGEDKV_DLPACK_DIR REQUIRED)
set(staged ${PROJECT_BINARY_DIR}/dlpack)
configure_file(${found}/dlpack/dlpack.h ${staged}/pagedkv/dlpack.h COPYONLY)
target_include_directories(pagedkv_objects PRIVATE ${staged})
target_include_directories(pagedkv PUBLIC $<BUILD_INTERFACE:${staged}>)
if(PAGEDKV_INSTALL AND NOT SKBUILD)
  install(FILES ${staged}/pagedkv/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/pagedkv)
endif()
