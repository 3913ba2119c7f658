# Finds other people's libraries: where an option says, or else on the system, or else by a pinned
# download. When one cannot be had, PAGEDKV_FAILURE says why.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/Fetch.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Licenses.cmake)

# A cross-compiler must not see the host's headers. An sdist's own copies come with their licence
# texts, and make a wheel that runs anywhere.
set(PAGEDKV_SEARCH_SYSTEM TRUE)
if(CMAKE_CROSSCOMPILING OR PAGEDKV_IN_SDIST)
  set(PAGEDKV_SEARCH_SYSTEM FALSE)
endif()

# A VALIDATOR of find_path for the functions below, whose arguments it reads. It clears `result`
# unless `folder` has their header, in a version that will do.
function(pagedkv_check_headers result folder)
  set(parts "")
  foreach(file IN LISTS arg_IN)
    if(EXISTS ${folder}/${file})
      file(STRINGS ${folder}/${file} lines REGEX "^#define ${arg_MACROS}(MAJOR|MINOR) +[0-9]+")
      list(APPEND parts ${lines})
    endif()
  endforeach()
  list(TRANSFORM parts REPLACE "^#define [^ ]+ +([0-9]+).*" "\\1")
  list(JOIN parts . version)
  if(NOT EXISTS ${folder}/${header} OR "${version}" VERSION_LESS "${arg_OLDEST}")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Like pagedkv_fetch, for a library that is compiled into pagedkv: its licence is installed too.
function(pagedkv_fetch_library result name)
  pagedkv_fetch(${result} ${name})
  if(${result})
    pagedkv_credit(${name} ${${result}}/include)
    set_property(GLOBAL APPEND PROPERTY pagedkv_downloaded_headers ${${result}}/include)
  endif()
  return(PROPAGATE ${result} PAGEDKV_FAILURE)
endfunction()

# pagedkv_find_headers(<result> <name> <header> OPTION <variable> [REQUIRED]
#                      [OLDEST <version> MACROS <prefix> IN <header>...])
# Sets `result` to the include folder of a header-only library. Its version is that of the macros
# <prefix>MAJOR and <prefix>MINOR.
function(pagedkv_find_headers result name header)
  cmake_parse_arguments(PARSE_ARGV 3 arg REQUIRED "OPTION;OLDEST;MACROS" IN)
  set(${arg_OPTION} "$ENV{${arg_OPTION}}" CACHE PATH "The folder that holds ${header}")
  set(folder "${${arg_OPTION}}")
  if(folder)
    set(usable TRUE)
    pagedkv_check_headers(usable ${folder})
    if(NOT usable)
      if(arg_OLDEST)
        string(APPEND header " of version ${arg_OLDEST} or later")
      endif()
      message(FATAL_ERROR "${arg_OPTION} is ${folder}, which holds no ${header}. Leave it empty to "
                          "have ${name} found or downloaded.")
    endif()
  elseif(PAGEDKV_SEARCH_SYSTEM)
    unset(on_system)
    find_path(on_system ${header} VALIDATOR pagedkv_check_headers NO_CACHE)
    set(folder ${on_system})
  endif()
  if(folder)
    pagedkv_credit(${name} ${folder})
  else()
    pagedkv_fetch_library(prefix ${name})
    if(prefix)
      set(folder ${prefix}/include)
    elseif(arg_REQUIRED)
      message(FATAL_ERROR "${PAGEDKV_FAILURE}")
    endif()
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
  return(PROPAGATE PAGEDKV_FAILURE)
endfunction()

# pagedkv_find_c_library(<name> <header> LIBRARY <library> SOURCES <file>...
#                        [OLDEST <version> MACROS <prefix> IN <header>...])
# Makes the target pagedkv_<name>: the system's library, or else the objects of those sources, which
# become part of pagedkv's own.
function(pagedkv_find_c_library name header)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "LIBRARY;OLDEST;MACROS" "SOURCES;IN")
  set(target pagedkv_${name})
  unset(headers)
  unset(library)
  if(PAGEDKV_SEARCH_SYSTEM)
    find_path(headers ${header} VALIDATOR pagedkv_check_headers NO_CACHE)
    find_library(library ${arg_LIBRARY} NO_CACHE)
  endif()
  if(headers AND library)
    add_library(${target} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION ${library} INTERFACE_INCLUDE_DIRECTORIES ${headers})
    return()
  endif()

  pagedkv_fetch_library(prefix ${name})
  if(NOT prefix)
    return(PROPAGATE PAGEDKV_FAILURE)
  endif()
  list(TRANSFORM arg_SOURCES PREPEND ${prefix}/src/)
  add_library(${target} OBJECT ${arg_SOURCES})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
  cmake_path(GET header PARENT_PATH own_folder)
  # libmd includes the header that its configure script writes, and needs nothing from it.
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${name}/config.h CONTENT "")
  target_include_directories(${target} SYSTEM PUBLIC ${prefix}/include
    PRIVATE ${prefix}/include/${own_folder} ${PROJECT_BINARY_DIR}/${name})
  # The C++ compiler's driver compiles C too. So a parent project gains no language.
  set_source_files_properties(${arg_SOURCES} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "-xc;-std=gnu99;-w")
endfunction()

# Gives `target`, which is made of pagedkv's objects, the libraries that they need.
function(pagedkv_link_dependencies target)
  foreach(library IN LISTS PAGEDKV_LIBRARIES)
    get_target_property(imported ${library} IMPORTED)
    if(imported)
      target_link_libraries(${target} PRIVATE ${library})
    else()
      target_sources(${target} PRIVATE $<TARGET_OBJECTS:${library}>)
    endif()
  endforeach()
endfunction()
