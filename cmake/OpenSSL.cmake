# Finds the system's OpenSSL, for ValkeyStore's TLS, and sets PAGEDKV_HAS_TLS. It is never fetched
# or installed along: a copy of our own would miss the system's security updates and its CAs.
set(PAGEDKV_TLS AUTO CACHE STRING "TLS for ValkeyStore: ON, OFF, or AUTO if OpenSSL is found")
if(NOT PAGEDKV_TLS)
  return()
endif()

get_directory_property(cached_before CACHE_VARIABLES)
find_package(OpenSSL 1.1.1 QUIET COMPONENTS SSL)
if(NOT PROJECT_IS_TOP_LEVEL)
  # What the search has cached would decide the parent project's own search for OpenSSL.
  get_directory_property(cached CACHE_VARIABLES)
  list(REMOVE_ITEM cached ${cached_before})
  foreach(name IN LISTS cached)
    set(${name} "${${name}}")
    unset(${name} CACHE)
  endforeach()
endif()

if(OpenSSL_FOUND)
  set(PAGEDKV_HAS_TLS TRUE)
  list(APPEND PAGEDKV_LIBRARIES OpenSSL::SSL)
else()
  pagedkv_leave_out("TLS for ValkeyStore" PAGEDKV_TLS "OpenSSL 1.1.1 or later was not found. \
Install its headers (libssl-dev on Debian), or set OPENSSL_ROOT_DIR.")
endif()
