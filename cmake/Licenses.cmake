# Installs the licence texts of other people's code that ends up in the binaries.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/Glob.cmake)

# pagedkv_credit(<name> <folder> [<pattern>...])
# `folder` holds the code's headers. The texts lie beside it, as in a fetched package or a source
# tree, or else where a pattern that is relative to it says.
function(pagedkv_credit name folder)
  if(NOT PAGEDKV_INSTALL)
    return()
  endif()
  pagedkv_glob(texts ${folder} ../licenses/* ../LICENSE* LICENSE* ${ARGN}
               OPTIONS LIST_DIRECTORIES false)
  if(NOT texts)
    message(STATUS "No licence text lies beside ${folder}: add ${name}'s if you pass binaries on")
  elseif(SKBUILD)
    install(FILES ${texts} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${name} COMPONENT python)
  else()
    install(FILES ${texts} DESTINATION ${CMAKE_INSTALL_DATADIR}/licenses/pagedkv/${name})
  endif()
endfunction()
