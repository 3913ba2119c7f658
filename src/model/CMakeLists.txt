pagedkv_add_sources(model.cpp)
