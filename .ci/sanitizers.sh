# The stages of .ci/run that use sanitizers.

# The start of a compiler launcher. A sanitizer finds nothing in kernels that this CPU cannot run.
ONLY_RUNNABLE=
grep -qw avx512f /proc/cpuinfo ||
  ONLY_RUNNABLE="$ROOT/.ci/add-flag;src/*backend@(/cpu/|_cxx)*;-include$ROOT/.ci/without-avx512.h;"

# Fails unless the Python module and the command that the tests find are those of the folder $1,
# and the sanitizers are in every file of ours that went into them.
check_instrumented() {
  local objects file
  objects=$(ninja -C "$1" -t inputs _core pagedkv_command | grep '\.o$' |
    grep -vE 'nanobind-static|pagedkv_(hiredis|libmd)')
  for file in $objects; do
    grep -q __asan_init "$1/$file" || fail "$file has no AddressSanitizer"
    [[ $file != *tiles* ]] || grep -q __ubsan_handle "$1/$file" || fail "$file has no UBSan"
  done
  PYTHONPATH=$PYTHONPATH:tests/python python - "$1" <<'PYTHON'
import pathlib, sys
import command, pagedkv._core
for file in (pathlib.Path(pagedkv._core.__file__), command.PROGRAM):
    assert file.is_relative_to(sys.argv[1]), f"the tests would use {file}"
PYTHON
}

# run_sanitized_pytest FOLDER [ARGUMENT...]
run_sanitized_pytest() (
  # Python itself is not instrumented. ASan's runtime must be loaded before anything else, and it
  # must find the C++ runtime at that moment, or the first exception ends the process.
  LD_PRELOAD="$("$CXX" -print-file-name=libasan.so) $("$CXX" -print-file-name=libstdc++.so)"
  # Python frees little at exit, so a file of options turns on leak checks for the command alone.
  # Tests expect the command to exit with 1 on bad input, so a report needs another status.
  ASAN_OPTIONS="detect_leaks=0:exitcode=86:include_if_exists='$ROOT/.ci/asan-%b.options'"
  export LD_PRELOAD ASAN_OPTIONS UBSAN_OPTIONS=exitcode=86:print_stacktrace=1 PYTHONPATH=$1/python
  check_instrumented "$1"
  # With pytest's usual capture, the report of a process that dies would be lost.
  run_pytest_in "$VENV" --capture=sys "${@:2}"
)

stage_sanitizers() {
  local folder=$ROOT/build-sanitizers link=-fsanitize=address,undefined
  setup_tools test
  install_valkey
  # A release build's flags, for ccache. With that build type, the module would lose its symbols.
  configure_tests "$folder" -DCMAKE_CXX_FLAGS='-O3 -DNDEBUG' -DPAGEDKV_CUDA=OFF \
    -DPAGEDKV_VALKEY=ON -DPAGEDKV_BUILD_COMMAND=ON -DPAGEDKV_BUILD_PYTHON=ON \
    -DPython_EXECUTABLE="$VENV/bin/python" \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$ONLY_RUNNABLE$ROOT/.ci/sanitize-library" \
    -DCMAKE_EXE_LINKER_FLAGS=$link -DCMAKE_MODULE_LINKER_FLAGS=$link
  cmake --build "$folder"
  run_ctest "$folder" -E python_emulated  # That one needs Transformers.
  # The ignored files need Transformers or a GPU, or test the project's own scripts. One test
  # measures peak memory, which means nothing while ASan holds freed blocks back.
  run_sanitized_pytest "$folder" tests/python -k 'not take_little_memory_of_their_own' \
    --ignore=tests/python/{transformers_adapter,devices} \
    --ignore=tests/python/test_{bench,bench_gpu,gpu_check,lint,replay_model_types}.py
}

# under_tsan PROGRAM [PATTERN]: runs the tests of build-races that match GoogleTest's pattern.
under_tsan() {
  # GCC's ThreadSanitizer fails to start where a kernel spreads addresses widely.
  local command=(setarch -R)
  "${command[@]}" true 2>/dev/null || command=()
  command+=("build-races/tests/$1" --gtest_filter="${2:-*}")
  [[ $("${command[@]}" --gtest_list_tests) == *$'\n  '* ]] || fail "$1 has no test like ${2:-*}"
  "${command[@]}" --gtest_brief=1
}

stage_races() {
  # Only the emulated GPU and the reference models run for longer than it takes to optimise them.
  local hot='*/@(pagedkv_emulated.dir/*.cu.o|test_support.dir/*)'
  # GCC's warnings are not reliable in instrumented code.
  configure_tests build-races -DCMAKE_CXX_FLAGS='-O0 -g1' -DPAGEDKV_SANITIZE=thread \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$ONLY_RUNNABLE$ROOT/.ci/add-flag;$hot;-O1;ccache" \
    -DPAGEDKV_WERROR=OFF
  cmake --build build-races --target stress_test kernel_tests
  under_tsan stress_test
  under_tsan kernel_tests \
    '*.TheSameBitsOnAnyThreadsInAnyOrder*:*.ThreadsShareOnePlan*:*.TheHeadsThatShare*/avx2'
  if ! has_cuda_headers build-races; then
    echo "There is no CUDA toolkit, so the CUDA kernels are not checked for races."
    return
  fi
  # On the emulated GPU, a missing barrier is a race.
  cmake --build build-races --target backend_emulated instructions_emulated
  under_tsan cuda/instructions_emulated
  under_tsan cuda/backend_emulated '-Runtime.EveryFailing*'
}
