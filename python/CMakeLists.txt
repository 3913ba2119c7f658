find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_ROOT AND NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind 3 CONFIG REQUIRED)

# A wheel uses the stable ABI from Python 3.12 on, which is as far back as nanobind can.
nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN pagedkv
  src/arguments.cpp
  src/array_types.cpp
  src/attention.cpp
  src/batch.cpp
  src/cache.cpp
  src/cache_owner.cpp
  src/dlpack.cpp
  src/gil.cpp
  src/merge.cpp
  src/module.cpp
  src/ops.cpp
  src/options.cpp
  src/python_store.cpp
  src/sequence.cpp
  src/step.cpp
  src/stores.cpp
  src/stream.cpp
  src/system.cpp
  src/tensor.cpp
  src/torch_threads.cpp
)
foreach(library IN ITEMS nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w)  # Not our code.
  endif()
endforeach()
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE pagedkv::pagedkv ${CMAKE_DL_LIBS})
target_compile_definitions(_core PRIVATE PAGEDKV_VERSION="${PROJECT_VERSION}")
set_target_properties(_core PROPERTIES UNITY_BUILD ${PAGEDKV_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
if(LINUX)
  # Another module in the process may embed another pagedkv.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

# Puts `module` among links to the sources, which makes the build's folder one for PYTHONPATH.
function(pagedkv_link_package module)
  set(sources ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/pagedkv)
  set(package ${CMAKE_CURRENT_BINARY_DIR}/pagedkv)
  set_target_properties(${module} PROPERTIES LIBRARY_OUTPUT_DIRECTORY $<1:${package}>)
  file(MAKE_DIRECTORY ${package})
  pagedkv_glob(entries ${sources} * OPTIONS CONFIGURE_DEPENDS RELATIVE ${sources})
  list(REMOVE_ITEM entries __pycache__)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${sources}/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
endfunction()

if(SKBUILD)
  pagedkv_credit(nanobind ${nanobind_DIR} ../../nanobind-*.dist-info/licenses/*)
  # nanobind has a hash map of its own, whose licence is the first comment of its header.
  file(READ ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h header)
  string(FIND "${header}" "*/" end)
  string(SUBSTRING "${header}" 0 ${end} text)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin_map/LICENSE "${text}*/\n")
  pagedkv_credit(robin_map ${CMAKE_CURRENT_BINARY_DIR}/robin_map)
  install(TARGETS _core LIBRARY DESTINATION pagedkv COMPONENT python)
else()
  pagedkv_link_package(_core)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_pagedkv_vllm
       ${CMAKE_CURRENT_BINARY_DIR}/_pagedkv_vllm SYMBOLIC)
endif()
