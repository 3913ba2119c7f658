# Keeps C programs that were linked to libpagedkv.so.0.1 running. A link to today's library would
# not do: a C++ program of 0.1 would then run too, with the wrong layouts of its structs. So the
# same objects are linked again, and export only the C interface, whose structs carry their size.
set(old_soname libpagedkv.so.0.1)
set(c_exports ${PROJECT_BINARY_DIR}/c_exports.map)
file(CONFIGURE OUTPUT ${c_exports} CONTENT "{ global: pagedkv_*; local: *; };\n")

add_library(pagedkv_old_soname SHARED $<TARGET_PROPERTY:pagedkv,SOURCES>)
get_target_property(libraries pagedkv LINK_LIBRARIES)
target_link_libraries(pagedkv_old_soname PRIVATE ${libraries})
target_link_options(pagedkv_old_soname PRIVATE LINKER:--version-script=${c_exports})
set_target_properties(pagedkv_old_soname PROPERTIES
  PREFIX "" OUTPUT_NAME ${old_soname} SUFFIX "" LINKER_LANGUAGE CXX LINK_DEPENDS ${c_exports})

# If the prefix has the real 0.1, C++ programs still need it, so it keeps the name. The new file is
# in a folder of its own, where ldconfig cannot give it that name either.
install(TARGETS pagedkv_old_soname LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/pagedkv)
string(CONFIGURE [[
  set(link "@CMAKE_INSTALL_LIBDIR@/@old_soname@")
  cmake_path(ABSOLUTE_PATH link BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}/")
  cmake_path(ABSOLUTE_PATH link NORMALIZE)
  if(NOT EXISTS "$ENV{DESTDIR}${link}.0")
    message(STATUS "Installing: $ENV{DESTDIR}${link}")
    file(CREATE_LINK pagedkv/@old_soname@ "$ENV{DESTDIR}${link}" SYMBOLIC)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${link}")
  endif()
]] make_link @ONLY)
install(CODE "${make_link}")
