pagedkv_add_sources(cpu_features.cpp)
