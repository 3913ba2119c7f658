# These are compiled apart from the other stores, so that a program linked to the static library
# needs hiredis only if it uses ValkeyStore.
if(PAGEDKV_VALKEY)
  pagedkv_add_sources(connection.cpp node.cpp router.cpp store.cpp url.cpp)
  target_link_libraries(pagedkv_objects PRIVATE pagedkv_hiredis)
else()
  pagedkv_add_sources(absent.cpp)
endif()
