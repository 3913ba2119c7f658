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

# The kernels take most of the build's time, and x86-64 has three sets of them.
option(PAGEDKV_NATIVE "Compile only the CPU kernels that are best for this machine" OFF)
if(PAGEDKV_NATIVE AND NOT CMAKE_CROSSCOMPILING)
  try_run(probe_status probe_compiled
    SOURCE_FROM_CONTENT probe.cpp [[
      #include <cstdio>
      #include "platform/cpu_features.cpp"
      int main() {
        const auto widest = pagedkv::detect_instruction_set();
        if (widest == pagedkv::InstructionSet::kAvx2) std::printf("PAGEDKV_ONLY_AVX2");
        if (widest >= pagedkv::InstructionSet::kAvx512) std::printf("PAGEDKV_ONLY_AVX512");
      }]]
    CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/src CXX_STANDARD 20
    NO_CACHE RUN_OUTPUT_VARIABLE only)
  if(probe_compiled AND probe_status EQUAL 0 AND only)
    set_property(SOURCE ${highway_sources} cpu/kernel_set.cpp TARGET_DIRECTORY pagedkv_objects
                 APPEND PROPERTY COMPILE_DEFINITIONS ${only})
  endif()
endif()

add_subdirectory(cuda)
