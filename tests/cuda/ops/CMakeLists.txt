pagedkv_add_cuda_test(operators attention_test.cpp blocks_test.cpp c_test.cpp concat_test.cpp
                      engine.cpp fixture.cpp mla_test.cpp slots_test.cpp)
target_sources(operators_emulated PRIVATE runtime_test.cpp)
