pagedkv_add_cuda_test(operators blocks_test.cpp c_test.cpp concat_test.cpp mla_test.cpp
                      fixture.cpp slots_test.cpp)
target_sources(operators_emulated PRIVATE runtime_test.cpp)
