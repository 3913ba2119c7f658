pagedkv_add_sources(
  digest.cpp
  directory/ledger.cpp
  directory/store.cpp
  escape.cpp
  record/inspect.cpp
  record/record.cpp
  record/safetensors.cpp
)

if(PAGEDKV_VALKEY)
  pagedkv_add_sources(
    valkey/connection.cpp
    valkey/node.cpp
    valkey/router.cpp
    valkey/store.cpp
    valkey/url.cpp
  )
  target_link_libraries(pagedkv_objects PRIVATE pagedkv_hiredis)
else()
  pagedkv_add_sources(valkey/absent.cpp)
endif()
