pagedkv_add_sources(
  attend_arguments.cpp
  cpu/attention/attend.cpp
  cpu/attention/block_runs.cpp
  cpu/attention/key_blocks.cpp
  cpu/attention/lookahead.cpp
  cpu/attention/schedule.cpp
  cpu/attention/shares.cpp
  cpu/cpu_backend.cpp
  cpu/kernel_set.cpp
  cpu/ops/move.cpp
  cpu/page_layout.cpp
  cpu/rope.cpp
  cpu/runner.cpp
  cpu/scratch.cpp
  cpu/write.cpp
  kv_view.cpp
)

# Highway compiles these once for each instruction set, so they cannot be joined with others.
set(highway_sources
  cpu/attention/row_tiles.cpp
  cpu/attention/task.cpp
  cpu/attention/tiles.cpp
  cpu/formats/rows.cpp
  cpu/ops/move_kernels.cpp
)
list(TRANSFORM highway_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
target_sources(pagedkv_objects PRIVATE ${highway_sources})
set_target_properties(pagedkv_objects PROPERTIES HIGHWAY_SOURCES "${highway_sources}")
# The tiles keep their sums in registers only if the loops over them are unrolled whole.
if(NOT PAGEDKV_SANITIZE)
  set_source_files_properties(cpu/attention/row_tiles.cpp cpu/attention/tiles.cpp
                              TARGET_DIRECTORY pagedkv_objects
                              PROPERTIES COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>")
endif()

add_subdirectory(cuda)
