# An optional part has an option that is ON, OFF, or AUTO to build it if that is possible.
include_guard()

# Sets `result` to whether `option` asks for its part outright, which AUTO does not.
function(pagedkv_is_asked_for result option)
  string(TOUPPER "${${option}}" value)
  if(value AND NOT value STREQUAL "AUTO")
    set(${result} TRUE PARENT_SCOPE)
  else()
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Leaves `part` out with a note that gives the reason, or stops if `option` asked for it.
function(pagedkv_leave_out part option reason)
  pagedkv_is_asked_for(asked ${option})
  if(asked)
    message(FATAL_ERROR "${option} is ${${option}}, but ${part} cannot be built: ${reason}")
  endif()
  message(NOTICE "Note: pagedkv is built without ${part}: ${reason}")
endfunction()
