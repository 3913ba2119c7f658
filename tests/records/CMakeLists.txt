pagedkv_add_suite(record_suite fuzzer.cpp prefetch_test.cpp save_test.cpp tiers_test.cpp)
pagedkv_add_test(record_tests $<TARGET_OBJECTS:record_suite>)

pagedkv_add_fuzzer(record_fuzzer fuzz_records
  pages/pending_load.cpp
  pages/prefix_index.cpp
  store/record/record.cpp
  store/record/safetensors.cpp
  tiers/identity.cpp
  tiers/saved/saved_sequence.cpp
  tiers/transfer.cpp
)
