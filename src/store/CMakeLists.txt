pagedkv_add_sources(
  digest.cpp
  directory/ledger.cpp
  directory/store.cpp
  escape.cpp
  record/inspect.cpp
  record/record.cpp
  record/safetensors.cpp
  touch.cpp
)

add_subdirectory(valkey)
