# The command's folder has more libraries than this one.
get_directory_property(PAGEDKV_HEADER_DIRS DIRECTORY ${PROJECT_SOURCE_DIR}/src/cli
                       DEFINITION PAGEDKV_HEADER_DIRS)
pagedkv_add_fuzzer(replay_fuzzer fuzz_replay
  cli/replay/lines.cpp
  cli/replay/model/config.cpp
  cli/replay/model/families.cpp
  cli/replay/model/token_size.cpp
  cli/replay/model/types.cpp
  cli/replay/player.cpp
  cli/replay/trace.cpp
  cli/system.cpp
  cli/terminal_text.cpp
)

# It is never built. It gives the linter a command for the file.
add_library(replay_fuzzer_source OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)
target_link_libraries(replay_fuzzer_source PRIVATE pagedkv_settings)
