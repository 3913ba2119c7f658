# An optional part has an option that is ON, OFF, or AUTO to build it if that is possible.
include_guard()

# Leaves `part` out with a note that gives the reason, or stops if `option` asked for it.
function(pagedkv_leave_out part option reason)
  string(TOUPPER "${${option}}" wanted)
  if(NOT wanted STREQUAL "AUTO")
    message(FATAL_ERROR "${option} is ${${option}}, but ${part} cannot be built: ${reason}")
  endif()
  message(NOTICE "Note: pagedkv is built without ${part}: ${reason}")
endfunction()
