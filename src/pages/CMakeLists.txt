# invariants.cpp is not part of the library: tests/CMakeLists.txt builds it for the tests.
pagedkv_add_sources(
  compaction.cpp
  eviction.cpp
  holder.cpp
  page_manager.cpp
  pending_load.cpp
  planner.cpp
  pool.cpp
  prefix_index.cpp
  region.cpp
  sequence_pages.cpp
  transaction.cpp
)
