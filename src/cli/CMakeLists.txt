pagedkv_find_headers(cli11 cli11 CLI/CLI.hpp OPTION PAGEDKV_CLI11_DIR)
pagedkv_find_headers(rapidjson rapidjson rapidjson/encodedstream.h OPTION PAGEDKV_RAPIDJSON_DIR)
if(NOT cli11 OR NOT rapidjson)
  pagedkv_leave_out("the command" PAGEDKV_BUILD_COMMAND "${PAGEDKV_FAILURE}")
  return()
endif()
list(APPEND PAGEDKV_HEADER_DIRS ${cli11} ${rapidjson})

# These run once for each line of a trace.
add_library(pagedkv_replay_loop OBJECT replay/lines.cpp replay/player.cpp replay/trace.cpp)

add_executable(pagedkv_command
  info.cpp
  inspect.cpp
  main.cpp
  replay/capacities.cpp
  replay/model/config.cpp
  replay/model/families.cpp
  replay/model/token_size.cpp
  replay/model/types.cpp
  replay/plot.cpp
  replay/replay.cpp
  report.cpp
  system.cpp
  terminal_text.cpp
  verify.cpp
)
# These run once and are mostly templates. Optimising them only slows the build.
target_compile_options(pagedkv_command PRIVATE -O0)
# CLI11 takes as long to compile as all the other files, so it gets a core of its own.
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(pagedkv_command PRIVATE pagedkv_replay_loop)
set_target_properties(pagedkv_command PROPERTIES
  OUTPUT_NAME pagedkv RUNTIME_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}/bin>)

foreach(target IN ITEMS pagedkv_replay_loop pagedkv_command)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${PAGEDKV_HEADER_DIRS})
  target_link_libraries(${target} PRIVATE pagedkv::pagedkv)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${PAGEDKV_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
endforeach()
if(LINUX)
  target_link_options(pagedkv_command PRIVATE LINKER:--as-needed)  # It has no use for hiredis.
endif()

if(SKBUILD)
  install(TARGETS pagedkv_command RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
elseif(PAGEDKV_INSTALL)
  if(BUILD_SHARED_LIBS)
    cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR
               BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE libraries)
    set_property(TARGET pagedkv_command APPEND PROPERTY INSTALL_RPATH ${PAGEDKV_ORIGIN}/${libraries})
  endif()
  install(TARGETS pagedkv_command)
endif()
