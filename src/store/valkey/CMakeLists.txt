# These are compiled apart from the other stores, and TLS with them, so that a program linked to the
# static library needs hiredis and OpenSSL only if it uses ValkeyStore.
if(NOT PAGEDKV_HAS_VALKEY)
  pagedkv_add_sources(absent.cpp)
  return()
endif()
pagedkv_add_sources(channel.cpp connection.cpp node.cpp router.cpp store.cpp topology.cpp url.cpp)
if(PAGEDKV_HAS_TLS)
  pagedkv_add_sources(${PROJECT_SOURCE_DIR}/src/platform/tls.cpp)
else()
  pagedkv_add_sources(${PROJECT_SOURCE_DIR}/src/platform/tls_absent.cpp)
endif()
