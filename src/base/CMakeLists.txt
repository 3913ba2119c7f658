pagedkv_add_sources(check.cpp dtype.cpp views.cpp)
