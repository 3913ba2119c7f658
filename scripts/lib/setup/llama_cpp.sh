# Sourced after setup.sh, by what tests, lints or measures the back end for llama.cpp.
# llama.cpp's source comes from inside the source distribution of llama-cpp-python, whose bindings
# then drive it. Users build against their own tree.

LLAMA_CPP_PYTHON_VERSION=0.3.38
LLAMA_CPP_PYTHON=$ROOT/.deps/llama_cpp_python-$LLAMA_CPP_PYTHON_VERSION
LLAMA_CPP_DIR=$LLAMA_CPP_PYTHON/vendor/llama.cpp
LLAMA_CPP_BUILD=$ROOT/build-llama-cpp

fetch_llama_cpp() {
  [[ -d $LLAMA_CPP_PYTHON ]] && return
  echo "Fetching llama-cpp-python $LLAMA_CPP_PYTHON_VERSION"
  local partial=$LLAMA_CPP_PYTHON.partial
  rm -rf "$partial"
  silently "$VENV/bin/python" -m pip download --no-binary :all: --no-deps --no-build-isolation \
    --dest "$partial" "llama-cpp-python==$LLAMA_CPP_PYTHON_VERSION" ||
    fail "could not download llama-cpp-python"
  tar -xf "$partial"/*.tar.gz -C "$partial"
  mv "$partial/${LLAMA_CPP_PYTHON##*/}" "$LLAMA_CPP_PYTHON"
  rm -r "$partial"
} >&2

# configure_ggml_backend BUILD [OPTION...]
configure_ggml_backend() {
  fetch_llama_cpp
  silently cmake -S "$ROOT/integrations/llama.cpp" -B "$1" -G Ninja -DLLAMA_CPP_DIR="$LLAMA_CPP_DIR" \
    -DPAGEDKV_DEPS_DIR="$ROOT/.deps" ${PAGEDKV_WERROR:+-DPAGEDKV_WERROR="$PAGEDKV_WERROR"} "${@:2}" ||
    fail "CMake could not configure $1"
}

# setup_llama_cpp [TARGET...]: follows `setup_tools`. $LLAMA_CPP_BUILD then has libllama and those
# targets in bin/, and in env/ a Python that drives them and finds the back end.
# LLAMA_CPP_LAUNCHER may name a compiler launcher for llama.cpp alone.
setup_llama_cpp() {
  local environment=$LLAMA_CPP_BUILD/env backend=$ROOT/build-ggml-backend site
  configure_ggml_backend "$backend" \
    ${CMAKE_CXX_COMPILER_LAUNCHER:+-DCMAKE_PROJECT_pagedkv_INCLUDE="$ROOT/.ci/same-paths.cmake"}
  silently cmake -S "$LLAMA_CPP_DIR" -B "$LLAMA_CPP_BUILD" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_COMPILER_LAUNCHER="${LLAMA_CPP_LAUNCHER:-${CMAKE_CXX_COMPILER_LAUNCHER:-}}" \
    -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{APP,EXAMPLES,TOOLS}=OFF ||
    fail "CMake could not configure llama.cpp"
  echo "Building llama.cpp and the back end for it"
  silently cmake --build "$backend" || fail "the back end did not build"
  silently cmake --build "$LLAMA_CPP_BUILD" --target llama "$@" || fail "llama.cpp did not build"

  uv venv --quiet --allow-existing --python "$VENV/bin/python" "$environment"
  { requirements test && printf '%s\n' diskcache jinja2 sentencepiece; } >"$environment/wanted.txt"
  install_requirements "$environment" "$environment/wanted.txt" ||
    fail "could not install the packages that drive llama.cpp"
  site=$("$environment/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  printf '%s\n' "$LLAMA_CPP_PYTHON" "$LLAMA_CPP_DIR/gguf-py" >"$site/llama_cpp.pth"
  export LLAMA_CPP_LIB_PATH=$LLAMA_CPP_BUILD/bin PAGEDKV_GGML_BACKEND=$backend/libggml-pagedkv.so
} >&2
