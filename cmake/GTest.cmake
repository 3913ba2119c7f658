# Provides the GTest::gtest and GTest::gtest_main targets.
# In order: the sources in PAGEDKV_GTEST_DIR, the system's libraries, the pinned sources.
set(PAGEDKV_GTEST_DIR "$ENV{PAGEDKV_GTEST_DIR}" CACHE PATH "GoogleTest's sources, to build it too")
set(gtest_sources "${PAGEDKV_GTEST_DIR}")
if(NOT gtest_sources)
  find_package(GTest 1.12 CONFIG QUIET)
  if(GTest_FOUND)
    return()
  endif()
  pagedkv_fetch_required(gtest_sources googletest)
endif()
set(BUILD_GMOCK OFF CACHE BOOL "Build GoogleMock")
set(INSTALL_GTEST OFF CACHE BOOL "Install GoogleTest")
add_subdirectory(${gtest_sources} googletest EXCLUDE_FROM_ALL SYSTEM)
