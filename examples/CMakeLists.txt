add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE pagedkv::pagedkv)

add_test(NAME quickstart COMMAND quickstart)
set_tests_properties(quickstart PROPERTIES PASS_REGULAR_EXPRESSION
  "two branches of 108 tokens use 320 KiB\na later request reused 100 of 110 tokens")

if(PAGEDKV_CORE_ONLY)
  return()  # The others use a store and the C interface.
endif()

add_executable(continuous_batching continuous_batching.cpp)
target_link_libraries(continuous_batching PRIVATE pagedkv::pagedkv)

add_test(NAME continuous_batching COMMAND continuous_batching)
# The shared system prompt gives 1100 hits, and the store at least the 1472 tokens in whole blocks.
set_tests_properties(continuous_batching PROPERTIES PASS_REGULAR_EXPRESSION
  "crowded: +[1-9][0-9]* of 1902 prompt tokens reused, [1-9][0-9]* preemptions.*\
restarted: 1[4-8][0-9][0-9] of 1902 .*\n0 calls .*\nthe answers agree")

enable_language(C)
add_executable(endless_chat endless_chat.c)
target_link_libraries(endless_chat PRIVATE pagedkv::pagedkv)
set_target_properties(endless_chat PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(endless_chat PRIVATE -pedantic-errors)

add_test(NAME endless_chat COMMAND ${CMAKE_COMMAND}
  "-DCHAT=${CMAKE_CROSSCOMPILING_EMULATOR};$<TARGET_FILE:endless_chat>"
  -P ${PROJECT_SOURCE_DIR}/tests/c/endless_chat.cmake)
