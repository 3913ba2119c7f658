pagedkv_add_sources(builder.cpp query_bounds.cpp query_group.cpp range_set.cpp sharing.cpp)
