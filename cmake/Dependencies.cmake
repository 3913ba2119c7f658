# What the library depends on. Sets PAGEDKV_HWY_HEADERS; PAGEDKV_HEADER_DIRS for the other
# header-only libraries; PAGEDKV_LIBRARIES for those that are linked; and PAGEDKV_HAS_VALKEY.
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)

# Highway's own library is not needed. Its version moved from one header to the other.
pagedkv_find_headers(PAGEDKV_HWY_HEADERS highway hwy/highway.h OPTION PAGEDKV_HWY_DIR REQUIRED
                     OLDEST 1.2 MACROS HWY_ IN hwy/base.h hwy/highway.h)
set(PAGEDKV_HEADER_DIRS "")
set(PAGEDKV_LIBRARIES "")
set(PAGEDKV_HAS_VALKEY FALSE)
set(PAGEDKV_HAS_TLS FALSE)
if(PAGEDKV_CORE_ONLY)
  return()
endif()

# Records and their keys: JSON, XXH3 and SHA-256.
pagedkv_find_headers(json_headers json nlohmann/json.hpp OPTION PAGEDKV_JSON_DIR REQUIRED)
pagedkv_find_headers(xxhash_headers xxhash xxhash.h OPTION PAGEDKV_XXHASH_DIR REQUIRED
                     OLDEST 0.8 MACROS XXH_VERSION_ IN xxhash.h)
list(APPEND PAGEDKV_HEADER_DIRS ${json_headers} ${xxhash_headers})
pagedkv_find_c_library(libmd sha2.h LIBRARY md SOURCES sha2.c)
if(NOT TARGET pagedkv_libmd)
  message(FATAL_ERROR "${PAGEDKV_FAILURE}")
endif()
list(APPEND PAGEDKV_LIBRARIES pagedkv_libmd)

if(PAGEDKV_VALKEY)
  pagedkv_find_c_library(hiredis hiredis/hiredis.h LIBRARY hiredis
                         SOURCES alloc.c async.c hiredis.c net.c read.c sds.c
                         OLDEST 1.0 MACROS HIREDIS_ IN hiredis/hiredis.h)
  if(TARGET pagedkv_hiredis)
    set(PAGEDKV_HAS_VALKEY TRUE)
    list(APPEND PAGEDKV_LIBRARIES pagedkv_hiredis)
    include(${CMAKE_CURRENT_LIST_DIR}/OpenSSL.cmake)
  else()
    pagedkv_leave_out(ValkeyStore PAGEDKV_VALKEY "${PAGEDKV_FAILURE}")
  endif()
endif()
