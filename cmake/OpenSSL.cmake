# Finds the system's OpenSSL, for ValkeyStore's TLS, and sets PAGEDKV_HAS_TLS. It is never fetched
# or installed along: a copy of our own would miss the system's security updates and its CAs.
set(PAGEDKV_TLS AUTO CACHE STRING "TLS for ValkeyStore: ON, OFF, or AUTO if OpenSSL is found")
set(PAGEDKV_HAS_TLS FALSE)
if(NOT PAGEDKV_TLS)
  return()
endif()

find_package(OpenSSL 1.1.1 QUIET COMPONENTS SSL)
string(TOUPPER ${PAGEDKV_TLS} wanted)
if(OpenSSL_FOUND)
  set(PAGEDKV_HAS_TLS TRUE)
elseif(wanted STREQUAL "AUTO")
  message(STATUS "ValkeyStore will have no TLS: that needs OpenSSL's headers (libssl-dev)")
else()
  message(FATAL_ERROR "PAGEDKV_TLS is ${PAGEDKV_TLS}, but OpenSSL 1.1.1 or later was not found. "
                      "Install its headers (libssl-dev), or set OPENSSL_ROOT_DIR.")
endif()
