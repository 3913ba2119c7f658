pagedkv_add_sources(
  cpu/cpu_backend.cpp
  cpu/key_blocks.cpp
  cpu/move.cpp
  cpu/page_layout.cpp
  cpu/rope.cpp
  cpu/runner.cpp
  cpu/schedule.cpp
  cpu/scratch.cpp
  cpu/target.cpp
  kv_view.cpp
)

# Highway compiles these once for each instruction set, so they cannot be joined with others.
target_sources(pagedkv_objects PRIVATE cpu/attention.cpp cpu/move_kernels.cpp cpu/rows.cpp cpu/tiles.cpp)
# The tiles keep their sums in registers only if the loops over them are unrolled whole.
if(NOT PAGEDKV_SANITIZE)
  set_source_files_properties(cpu/tiles.cpp TARGET_DIRECTORY pagedkv_objects
                              PROPERTIES COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>")
endif()

add_subdirectory(cuda)
