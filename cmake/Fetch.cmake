# Downloads the archives of Pins.cmake, checks them, and unpacks them into PAGEDKV_DEPS_DIR.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/Pins.cmake)

if(EXISTS ${PROJECT_SOURCE_DIR}/third_party)  # An sdist brings its libraries along.
  set(default_deps_dir ${PROJECT_SOURCE_DIR}/third_party)
elseif(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(default_deps_dir ${PROJECT_SOURCE_DIR}/.deps)  # One download serves every build folder.
else()
  set(default_deps_dir ${PROJECT_BINARY_DIR}/deps)
endif()
set(PAGEDKV_DEPS_DIR ${default_deps_dir} CACHE PATH "Where downloaded libraries are kept")
set(PAGEDKV_MIRROR "" CACHE STRING "A mirror of Debian's archive, to download from alone")

# Sets `result` to the mirrors of Debian's archive that apt is set up with, if there is an apt.
function(pagedkv_ask_apt_for_mirrors result)
  execute_process(COMMAND apt-get indextargets --no-release-info --format "$(REPO_URI)"
                  OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REPLACE "\n" ";" listed "${listed}")
  list(FILTER listed INCLUDE REGEX "^https?://.*/debian/$")
  list(REMOVE_DUPLICATES listed)
  set(${result} ${listed} PARENT_SCOPE)
endfunction()

# Sets `result` to the URLs at which an address of a pin may be found.
function(pagedkv_urls_of result address)
  set(mirrors "${PAGEDKV_MIRROR}")
  if(NOT mirrors)
    set(mirrors "$ENV{PAGEDKV_MIRROR}")
  endif()
  if(address MATCHES "^pool/")
    if(NOT mirrors)
      pagedkv_ask_apt_for_mirrors(mirrors)
    endif()
    list(TRANSFORM mirrors REPLACE "^/(.*)" "file:///\\1")
    list(TRANSFORM mirrors REPLACE "/+$" "")
    list(TRANSFORM mirrors APPEND "/${address}")
    set(${result} ${mirrors} PARENT_SCOPE)
  elseif(mirrors)
    set(${result} "" PARENT_SCOPE)
  else()
    set(${result} ${address} PARENT_SCOPE)
  endif()
endfunction()

# Sets `failures` to nothing once `file` has the pinned bytes, or else to a line for each attempt.
function(pagedkv_download failures name file)
  get_property(from GLOBAL PROPERTY pagedkv_${name}_from)
  set(lines "")
  while(from)
    list(POP_FRONT from address wanted)
    pagedkv_urls_of(urls ${address})
    foreach(url IN LISTS urls)
      # EXPECTED_HASH would make a failure fatal, where the next address may still do.
      file(DOWNLOAD ${url} ${file} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
      list(POP_FRONT status failed why)
      if(NOT failed)
        file(SHA256 ${file} found)
        if(found STREQUAL wanted)
          set(${failures} "" PARENT_SCOPE)
          return()
        endif()
        set(why "its SHA-256 is ${found}, not ${wanted}")
      endif()
      string(REGEX REPLACE "://[^/]*@" "://" url ${url})  # A password stays out of the log.
      string(APPEND lines "\n  ${url}: ${why}")
    endforeach()
  endwhile()
  set(${failures} "${lines}" PARENT_SCOPE)
endfunction()

function(pagedkv_unpack name archive folder)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${archive}.whole TOUCH)
  file(GLOB top ${archive}.whole/*)
  get_property(keep GLOBAL PROPERTY pagedkv_${name}_keep)
  while(keep)
    list(POP_FRONT keep pattern destination)
    file(GLOB matches ${top}/${pattern})
    file(COPY ${matches} DESTINATION ${archive}.kept/${destination})
  endwhile()
  file(RENAME ${archive}.kept ${folder})  # So a folder of that name is always whole.
endfunction()

# Sets `result` to the folder that has the pinned library's include/, licenses/ and src/. If it
# cannot be had, `result` is empty, and PAGEDKV_FAILURE says why.
function(pagedkv_fetch result name)
  get_property(version GLOBAL PROPERTY pagedkv_${name}_version)
  set(folder ${PAGEDKV_DEPS_DIR}/${name}-${version})
  set(${result} ${folder} PARENT_SCOPE)
  if(NOT EXISTS ${folder})  # A filled folder may be read-only.
    file(LOCK ${PAGEDKV_DEPS_DIR} DIRECTORY GUARD FUNCTION)
  endif()
  if(EXISTS ${folder})
    return()
  endif()

  message(STATUS "Downloading ${name} ${version}")
  set(partial ${folder}.partial)
  file(REMOVE_RECURSE ${partial})
  pagedkv_download(failures ${name} ${partial}/archive)
  if(failures)
    set(${result} "" PARENT_SCOPE)
    string(CONCAT failure "${name} ${version} could not be downloaded.${failures}\n"
      "Install it, name a mirror of Debian's archive in PAGEDKV_MIRROR, or build from an sdist. "
      "See \"Dependencies\" in docs/install.md.")
    set(PAGEDKV_FAILURE "${failure}" PARENT_SCOPE)
  else()
    pagedkv_unpack(${name} ${partial}/archive ${folder})
  endif()
  file(REMOVE_RECURSE ${partial})
endfunction()

# The same, for a library that the build cannot do without.
function(pagedkv_fetch_required result name)
  pagedkv_fetch(folder ${name})
  if(NOT folder)
    message(FATAL_ERROR "${PAGEDKV_FAILURE}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
