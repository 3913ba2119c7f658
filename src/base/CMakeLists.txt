pagedkv_add_sources(check.cpp dtype.cpp interrupt.cpp views.cpp)
