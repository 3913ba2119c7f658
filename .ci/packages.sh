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

# Both environments have one path, so the second finds torch's bytecode compiled.
clean_environment() { uv venv --quiet --clear --python "$VENV/bin/python" env; }

generate_with_model() {
  uv pip freeze --quiet --python "$VENV/bin/python" | grep -E '^(torch|transformers)==' >wanted.txt
  install_requirements env wanted.txt
  env/bin/python -I -X pycache_prefix="$scratch/bytecode" "$ROOT/tests/packages/generate.py"
}

check_wheel() {
  local package fetched=()
  for package in libhwy nlohmann_json xxhash libboost-headers cli11 rapidjson dlpack; do
    if compgen -G "$ROOT/.deps/$package-*" >/dev/null; then fetched+=("$package"); fi
  done
  env/bin/python -I "$ROOT/tests/packages/check_wheel.py" "${fetched[@]}"
}

stage_wheel() {
  # The pip of Debian 12 has no -C.
  local settings=(--config-settings={build-dir=build-wheel,"cmake.define.$SAME_PATHS"})
  setup_tools test
  enter_scratch
  unset PYTHONPATH

  # With neither --sdist nor --wheel, uv builds the sdist and then the wheel from it.
  counting_compilations uv build --python "$VENV/bin/python" "${settings[@]}" -o dist source
  clean_environment
  uv pip install --quiet --python env/bin/python dist/*.whl
  check_wheel
  silently env/bin/python -I "$ROOT/examples/speculative_tree.py"  # With NumPy alone.
  generate_with_model

  git init --quiet source
  git -C source add --all
  git -C source -c user.name=CI -c user.email=ci@localhost commit --quiet -m "The working tree"
  clean_environment
  counting_compilations "$VENV/bin/python" -m pip --python env/bin/python install \
    "${settings[@]}" "git+file://$scratch/source"
  rm -rf source
  check_wheel
  generate_with_model
}
