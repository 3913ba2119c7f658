# A glob within a folder. file(GLOB) alone would take brackets in the folder's name for a pattern.
include_guard(GLOBAL)

# pagedkv_glob(<result> <folder> <pattern>... [OPTIONS <option of file(GLOB)>...])
function(pagedkv_glob result folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" OPTIONS)
  string(REGEX REPLACE "[][*?]" "[\\0]" folder "${folder}")
  set(patterns "")
  foreach(pattern IN LISTS arg_UNPARSED_ARGUMENTS)
    cmake_path(SET pattern NORMALIZE "${folder}/${pattern}")  # After brackets, .. matches nothing.
    list(APPEND patterns "${pattern}")
  endforeach()
  file(GLOB matches ${arg_OPTIONS} ${patterns})
  set(${result} ${matches} PARENT_SCOPE)
endfunction()
