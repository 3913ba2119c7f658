pagedkv_add_sources(builder.cpp query_bounds.cpp range_set.cpp sharing.cpp)
