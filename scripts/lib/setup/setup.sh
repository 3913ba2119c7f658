# Sourced by the scripts. `setup EXTRA...` leaves $VENV/bin/python with pagedkv, built from this
# checkout, and with those extras of pyproject.toml; the command is $VENV/bin/pagedkv. It needs a
# C++20 compiler and Python 3.11+, which CXX and PYTHON can name. It redoes only what has changed,
# and prints to stderr alone.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
VENV=$ROOT/.venv
BUILD=$ROOT/build-venv
NATIVE=OFF  # The tests and the benchmark need the kernels of every instruction set.
JOBS=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}

fail() {
  echo "error: $*" >&2
  exit 1
}

# Shows a command's output only if it fails.
silently() {
  local output
  output=$("$@" 2>&1) && return 0
  echo "$output" >&2
  return 1
}

make_venv() {
  "$VENV/bin/uv" --version >/dev/null 2>&1 && "$VENV/bin/python" -c '' 2>/dev/null && return
  local python
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
    echo "Making $VENV"
    "$python" -m venv "$VENV" || fail "Python has no venv module (on Debian: python3-venv)"
    rm -f "$VENV"/installed-*
    "$VENV/bin/python" -m pip install --quiet --force-reinstall uv || fail "could not install uv"
    return
  done
  fail "Python 3.11 or later is needed; set PYTHON if it goes by another name"
}

# Prints what building and running need, and what extra $1 does.
requirements() {
  "$VENV/bin/python" - "$ROOT/pyproject.toml" "$1" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    toml = tomllib.load(file)
project = toml["project"]
base = ["ninja", *toml["build-system"]["requires"], *project["dependencies"]]
print(*{"base": base, **project["optional-dependencies"]}[sys.argv[2]], sep="\n")
PYTHON
}

# install_requirements ENVIRONMENT FILE
install_requirements() {
  local uv=("$VENV/bin/uv" pip install --python "$1/bin/python")
  # The CPU build of torch is a tenth of the download, but comes from an index of its own.
  if grep -q torch "$2"; then
    UV_HTTP_RETRIES=0 UV_HTTP_CONNECT_TIMEOUT=5 "${uv[@]}" --torch-backend cpu -r "$2" \
      2>/dev/null && return
    if [[ $OSTYPE == linux* ]] && ! "$VENV/bin/uv" pip show -q --python "$1/bin/python" torch; then
      echo "note: torch's CPU build could not be installed from its own index, so the CUDA build" \
        "comes next. It runs on a CPU too, but takes about 6 GB. To avoid that, press Ctrl-C," \
        "install the torch of your choice in $1, and start again." >&2
    fi
  fi
  # Unlike uv, pip follows a mirror named in pip.conf.
  "${uv[@]}" --quiet -r "$2" ||
    "$VENV/bin/python" -m pip --python "$1/bin/python" install --quiet -r "$2"
}

# A package whose installation was interrupted passes for installed, though it lacks files. Both uv
# and pip write INSTALLER after those files.
forget_partial_packages() {
  local info
  for info in "$VENV"/lib/python*/site-packages/*.dist-info; do
    [[ -e $info/INSTALLER ]] || rm -rf "$info"
  done
}

install_extra() {
  local wanted stamp=$VENV/installed-$1
  wanted=$(requirements "$1") || fail "pyproject.toml has no extra called $1"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing" $wanted
  forget_partial_packages
  echo "$wanted" >"$stamp.txt"
  install_requirements "$VENV" "$stamp.txt" || fail "could not install the packages above"
  mv "$stamp.txt" "$stamp"
}

# The system's CMake is what users build with, so it is used here too if it is recent enough.
provide_cmake() {
  local version
  version=$(PATH=$VENV/bin:$PATH cmake --version 2>/dev/null | grep -om1 '[0-9][0-9.]*') || true
  printf '%s\n' 3.25 "$version" | sort -CV && return
  echo "Installing cmake"
  echo 'cmake>=3.25' >"$VENV/installed-cmake.txt"
  install_requirements "$VENV" "$VENV/installed-cmake.txt" || fail "could not install CMake"
}

# Installs the extras named, and puts the environment's tools on PATH.
setup_tools() {
  local extra
  make_venv
  for extra in base "$@"; do install_extra "$extra"; done
  provide_cmake
  # Every way of building must name the compiler alike for ccache to serve them all.
  export PATH=$VENV/bin:$PATH CXX=${CXX:-c++} CMAKE_BUILD_PARALLEL_LEVEL=$JOBS
  unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing, so every import of torch would.
  if command -v ccache >/dev/null; then
    export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
    export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$ROOT}
  fi
} >&2

# fetch_program SPEC FOLDER: installs a program from conda-forge.
fetch_program() {
  "$VENV/bin/uv" run --quiet --python "$VENV/bin/python" \
    "$ROOT/scripts/lib/setup/fetch_program.py" "$@"
}

# Puts a server for the tests and the benchmark on PATH, if there is none. Follows `setup`.
install_valkey() {
  command -v valkey-server redis-server >/dev/null && return
  echo "Installing valkey-server"
  fetch_program 'valkey-server >=9,<10' "$ROOT/.deps/valkey" ||
    fail "could not install valkey-server from conda-forge; put it or redis-server on PATH"
  ln -sf "$ROOT/.deps/valkey/bin/valkey-server" "$VENV/bin/"
} >&2

# CUDA's kernels take minutes to compile, so only a machine that can run them pays by default.
wanted_cuda() {
  if [[ -n ${PAGEDKV_CUDA:-} ]]; then
    echo "$PAGEDKV_CUDA"
  elif [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    echo AUTO
  else
    echo OFF
  fi
}

# Configures $BUILD with any further CMake options.
configure() {
  [[ -f $BUILD/build.ninja ]] || set -- --fresh "$@"  # A first attempt may have been cut short.
  silently cmake -S "$ROOT" -B "$BUILD" -G Ninja -DPAGEDKV_BUILD_PYTHON=ON \
    -DPython_EXECUTABLE="$VENV/bin/python" -DPAGEDKV_CUDA="$(wanted_cuda)" \
    -DPAGEDKV_NATIVE=$NATIVE ${PAGEDKV_WERROR:+-DPAGEDKV_WERROR="$PAGEDKV_WERROR"} "$@" ||
    fail "CMake could not configure $BUILD"
}

is_configured() {
  [[ -f $BUILD/build.ninja ]] &&
    grep -qx "PAGEDKV_CUDA:STRING=$(wanted_cuda)" "$BUILD/CMakeCache.txt" &&
    grep -qx "PAGEDKV_NATIVE:BOOL=$NATIVE" "$BUILD/CMakeCache.txt" &&
    grep -qx "PAGEDKV_WERROR:BOOL=${PAGEDKV_WERROR:-.*}" "$BUILD/CMakeCache.txt"
}

# Whether the build folder $1, configured with the tests, found the CUDA toolkit's headers.
has_cuda_headers() { ! grep -q '^PAGEDKV_CUDA_INCLUDE_DIR:.*NOTFOUND$' "$1/CMakeCache.txt"; }

# run_ctest FOLDER [OPTION...]
run_ctest() { ctest --parallel "$JOBS" --output-on-failure --no-tests=error --test-dir "$@"; }

# run_pytest_in ENVIRONMENT [ARGUMENT...]
# Tiny models gain nothing from threads, so processes share the cores. Each has its own torch.
run_pytest_in() {
  OMP_NUM_THREADS=1 "$1/bin/pytest" -n "$((JOBS < 4 ? JOBS : 4))" --dist worksteal "${@:2}"
}

# Runs the pagedkv command, which is built first if it is missing or older than the library.
run_command() {
  local command=$BUILD/bin/pagedkv
  if [[ ! -x $command || $BUILD/src/libpagedkv.a -nt $command ]]; then
    echo "Building the pagedkv command" >&2
    silently env PATH="$VENV/bin:$PATH" cmake --build "$BUILD" --parallel "$JOBS" --target pagedkv_command ||
      fail "the pagedkv command did not build; run scripts/demo or scripts/test first"
  fi
  exec "$command" "$@"
}

# The demo has no use for the command, so what goes into $VENV is a script that builds it on demand.
install_command() {
  local script=$VENV/bin/pagedkv
  printf '#!/usr/bin/env bash\n. %q\nrun_command "$@"\n' "$ROOT/scripts/lib/setup/setup.sh" \
    >"$script.$$"
  chmod +x "$script.$$"
  mv -f "$script.$$" "$script"
}

setup() {
  setup_tools "$@"
  is_configured || configure
  cmake --build "$BUILD" --target _core || fail "the build failed"
  local site
  site=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$BUILD/python" >"$site/pagedkv.pth"
  install_command
} >&2

# Like `setup` with no extras, but it compiles only what the demo runs: the best kernels for this
# CPU. A build that has all the kernels already keeps them, so that none is compiled twice.
setup_for_demo() {
  PAGEDKV_CUDA=OFF
  if ! compgen -G "$BUILD/python/pagedkv/_core*.so" >/dev/null ||
    grep -qx PAGEDKV_NATIVE:BOOL=ON "$BUILD/CMakeCache.txt"; then
    NATIVE=ON
  fi
  setup
}
