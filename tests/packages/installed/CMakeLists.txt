# A user's project that finds an installed pagedkv. With ONLY_C, it has no C++ compiler.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)
if(NOT ONLY_C)
  enable_language(CXX)
endif()
add_compile_options(-Wall -Wextra -Werror)
enable_testing()

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
configure_file(${root}/examples/endless_chat.c chat.c COPYONLY)

find_package(pagedkv 0.1 REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE pagedkv::pagedkv)

add_test(NAME chat COMMAND ${CMAKE_COMMAND} -DCHAT=$<TARGET_FILE:chat>
                           -P ${root}/tests/c/endless_chat.cmake)

# Again, as another dependency might. The request above is that of a project written for 0.1.
find_package(pagedkv 0.2 REQUIRED)
if(NOT ONLY_C)
  foreach(name IN ITEMS quickstart continuous_batching)
    add_executable(${name} ${root}/examples/${name}.cpp)
    target_link_libraries(${name} PRIVATE pagedkv::pagedkv)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endif()
