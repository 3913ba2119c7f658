pagedkv_add_sources(
  check.cpp
  dtype.cpp
  process.cpp
  thread_pool.cpp
  views.cpp
)
