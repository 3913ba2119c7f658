# The stages of .ci/run that take pagedkv as its users do. Each builds a copy of the sources, and
# removes it before using what was installed. ccache has the objects from the tests' build.

SAME_PATHS=CMAKE_PROJECT_pagedkv_INCLUDE=$ROOT/.ci/same-paths.cmake

# Makes $scratch outside the checkout, beside uv's cache so that torch arrives as hard links, and
# copies the working tree to $scratch/source.
enter_scratch() {
  scratch=$(mktemp -d -p "$(dirname "$(uv cache dir)")" pagedkv-ci.XXXXXX)
  trap 'rm -rf "$scratch"' EXIT
  mkdir "$scratch/source"
  git ls-files -z --cached --others --exclude-standard |
    tar -c --null --ignore-failed-read -T - | tar -x -C "$scratch/source"
  cd "$scratch"
}

# Runs a build, and says how much of it ccache did not have.
counting_compilations() {
  local log=$scratch/ccache.log
  : >"$log"
  CCACHE_STATSLOG=$log silently "$@"
  echo "compiled afresh: $(grep -cx cache_miss "$log") of $(grep -c '^# ' "$log") files"
}

# build_copy FOLDER PROJECT [OPTION...]
build_copy() {
  silently cmake -B "source/$1" -S "source/$2" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -D"$SAME_PATHS" "${@:3}"
  counting_compilations cmake --build "source/$1"
}

check_embedded() {
  build_copy build-embedded tests/packages/embedded -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  silently run_ctest source/build-embedded
  [[ $(ctest --test-dir source/build-embedded -N) == *"Total Tests: 1" ]] ||
    fail "a subdirectory adds tests"
  silently cmake --install source/build-embedded --prefix "$scratch/embedded"
  [[ ! -e embedded ]] || fail "a subdirectory installs $(find embedded -type f)"
  local flags
  flags=$(grep '"command".*quickstart' source/build-embedded/compile_commands.json)
  [[ ! $flags =~ \ -[Wf]|-isystem|source/src ]] || fail "a subdirectory adds flags: $flags"
}

# use_installed C-COMPILER C++-COMPILER
use_installed() (
  export CC=$1 CXX=$2 CMAKE_PREFIX_PATH=$scratch/prefix CCACHE_BASEDIR=$scratch
  export PKG_CONFIG_PATH=$(echo "$scratch"/prefix/lib*/pkgconfig)
  local only_c flags
  for only_c in OFF ON; do
    rm -rf consumer
    silently cmake -B consumer -S "$ROOT/tests/packages/installed" -G Ninja -DONLY_C=$only_c
    silently cmake --build consumer
    silently run_ctest consumer
  done
  flags="$(pkg-config --libs pagedkv) -Wl,-rpath,$(pkg-config --variable=libdir pagedkv)"
  "$CC" -std=c99 -pedantic -Wall -Wextra -Werror $(pkg-config --cflags pagedkv) \
    "$ROOT/examples/endless_chat.c" $flags -o chat
  cmake -DCHAT=./chat -P "$ROOT/tests/c/endless_chat.cmake"
  ccache "$CXX" -std=c++20 -Wall -Wextra -Werror $(pkg-config --cflags pagedkv) \
    -c "$ROOT/examples/quickstart.cpp" -o quickstart.o
  "$CXX" quickstart.o $flags -o quickstart
  silently ./quickstart
  [[ $("$CXX" -std=c++17 -E $(pkg-config --cflags pagedkv) "$ROOT/examples/quickstart.cpp" \
    2>&1 >/dev/null) == *"pagedkv needs C++20"* ]] || fail "an older C++ gets no clear error"
  [[ ! $(nm --undefined-only chat quickstart) =~ redis|SSL_ ]] ||
    fail "a program that uses no store needs hiredis or OpenSSL"
)

stage_library() {
  local kind shared=OFF
  enter_scratch
  [[ ! -d $ROOT/.deps ]] || cp -a --reflink=auto "$ROOT/.deps" source/
  check_embedded
  for kind in static shared; do
    build_copy build-$kind . -DBUILD_SHARED_LIBS=$shared -DPAGEDKV_BUILD_EXAMPLES=OFF
    silently cmake --install source/build-$kind --prefix "$scratch/$kind"
    shared=ON
  done
  "$ROOT/tests/packages/check_old_soname.sh" shared source/build-shared
  rm -r source
  if grep -rIF -e "$scratch" -e "$ROOT" static shared; then fail "an installation names a path"; fi
  "$ROOT/tests/packages/check_exports.py" shared/lib*/libpagedkv.so shared/include
  for kind in static shared; do
    mv $kind prefix
    silently prefix/bin/pagedkv info
    use_installed gcc g++
    use_installed clang clang++
    rm -r prefix
    echo "the $kind library works from C and C++, with gcc and clang"
  done
}

# The manual's commands, with the system's own tools. Two users work at once: one has nvcc.
stage_install() {
  setup_tools test
  fetch_llama_cpp
  uv pip freeze --quiet --python "$VENV/bin/python" | grep -E '^(torch|transformers)==' \
    >"$VENV/installed-models.txt"
  enter_scratch
  git init --quiet source
  git -C source add --all
  git -C source -c user.name=CI -c user.email=ci@localhost commit --quiet -m "The working tree"
  install_as with-nvcc "$(dirname "$(command -v nvcc || echo /usr/bin/nvcc)"):" &
  local first=$! status=0
  install_as without-nvcc "" || status=1
  wait $first || status=1
  ((status == 0)) || fail "a command of the manual failed"
  run_pytest_in "$VENV" "$ROOT/tests/packages"
}

# install_as USER PATH-PREFIX
install_as() {
  local home=$scratch/$1 passed
  git clone --quiet source "$home/pagedkv"
  ln -s "$LLAMA_CPP_DIR" "$home/llama.cpp"
  # This user has torch already, which pip would take minutes to unpack.
  uv venv --quiet --python /usr/bin/python3 "$home/pagedkv/env"
  install_requirements "$home/pagedkv/env" "$VENV/installed-models.txt" 2>/dev/null
  "$VENV/bin/python" "$ROOT/tests/packages/manual_script.py" >"$home/manual.sh"
  # Beside what reaches the network, only what lets ccache serve the builds is passed on.
  mapfile -t passed < <(env | grep -iE \
    '^(LANG|LC_\w*|\w*_proxy|PIP_\w*|HF_\w*|SSL_\w*|\w*_CA_BUNDLE|PAGEDKV_(MIRROR|WERROR)|CUDAFLAGS)=')
  (cd "$home/pagedkv" && env -i "${passed[@]}" HOME="$home" PATH="$2/usr/bin:/bin" CXX=c++ \
    XDG_CACHE_HOME="${XDG_CACHE_HOME:-$HOME/.cache}" CCACHE_DIR="$(ccache -k cache_dir)" \
    CMAKE_TOOLCHAIN_FILE="$ROOT/.ci/same-paths-toolchain.cmake" SKBUILD_BUILD_DIR=build-wheel \
    bash -e "$home/manual.sh" 3>&1 >"$home/log" 2>&1 | sed "s/^/$1: /") ||
    { grep -v "^Requirement already" "$home/log" | tail -n 60 && return 1; }
}

# offline COMMAND...
offline() { unshare --map-root-user --net "$@"; }

# What .github/workflows/wheels.yml does, as far as that is possible without its containers.
stage_wheel() {
  local oldest=$ROOT/.deps/python-3.12 newest=$ROOT/.deps/python-3.14 settings example
  setup_tools release
  fetch_program 'python 3.12.*' "$oldest"
  fetch_program 'python 3.14.* *_cp314' "$newest"
  fetch_program 'actionlint >=1.7,<2' "$ROOT/.deps/actionlint"
  PATH=$ROOT/.deps/actionlint/bin:$PATH actionlint .github/workflows/*.yml
  [[ $(cibuildwheel --print-build-identifiers) == *cp312-manylinux* ]] ||
    fail "cibuildwheel would build no wheel for the stable ABI"
  mapfile -t settings < <(python -c 'import tomllib
for item in tomllib.load(open("pyproject.toml", "rb"))["tool"]["cibuildwheel"]["config-settings"].items():
    print("-C%s=%s" % item)')
  enter_scratch
  unset PYTHONPATH

  mkdir source/my-env && touch source/my-env/stray
  silently uv build --sdist --python "$VENV/bin/python" -o dist source
  [[ $(tar -tf dist/*.tar.gz) != *my-env* ]] || fail "the sdist has a folder that is not ours"
  rm -r source
  # Like those containers, this one has the newest CMake. The other stages use the system's.
  uv venv --quiet --seed --python "$oldest/bin/python" builder
  uv pip install --quiet --python builder/bin/python cmake -r <(requirements base)
  counting_compilations offline builder/bin/pip wheel --no-index --no-build-isolation --no-deps \
    "${settings[@]}" -Cbuild-dir=build-wheel -C"cmake.define.$SAME_PATHS" -w dist dist/*.tar.gz
  silently auditwheel repair -w wheelhouse dist/*-cp312-abi3-*.whl
  silently abi3audit --strict wheelhouse/*.whl
  rm -r builder

  uv venv --quiet --python "$newest/bin/python" env
  uv pip install --quiet --python env/bin/python wheelhouse/*.whl
  env/bin/python -I "$ROOT/tests/packages/check_wheel.py" --published
  for example in external_engine mla_operators speculative_tree; do
    silently env/bin/python -I "$ROOT/examples/$example.py"  # With NumPy alone.
  done
  ls wheelhouse
}
