# Gathers what scripts/gpu-check needs on a machine without a network. Sourced after setup.sh.

OFFLINE=$ROOT/.deps/offline
# What is built there, which decides what is fetched.
OFFLINE_OPTIONS=(-DPAGEDKV_BUILD_TESTS=ON -DPAGEDKV_BUILD_PYTHON=ON -DPAGEDKV_BUILD_COMMAND=OFF
  -DPAGEDKV_BUILD_EXAMPLES=OFF -DPAGEDKV_INSTALL=OFF -DPAGEDKV_VALKEY=OFF)
# All in pure Python, so they serve any interpreter.
OFFLINE_PACKAGES='(markdown-it-py|nanobind|pytest|tabulate)[<=>]'
# Its wheels stay zipped, since they unpack to several times their size.
OFFLINE_TRANSFORMERS='transformers=='
OFFLINE_MOST_MIB=50

# Changes with the versions wanted, and with the kind of processor, since GoogleTest is compiled.
offline_stamp() {
  uname -sm
  grep -rhE "pagedkv_(fetch|find_headers)\(|\"($OFFLINE_PACKAGES|$OFFLINE_TRANSFORMERS)" \
    --include={'*.cmake',CMakeLists.txt,pyproject.toml} "$ROOT"/{cmake,src,python,pyproject.toml} |
    LC_ALL=C sort | cksum
}

is_prepared() { [[ -f $OFFLINE/prepared && $(<"$OFFLINE/prepared") == "$(offline_stamp)" ]]; }

# Boost has 200 MiB of headers. This keeps those of its libraries that the sources reach.
trim_boost() {
  local include used entry
  include=$(echo "$OFFLINE"/libboost-headers-*/include)
  used=$(grep -rh '^#include <boost/' "$ROOT/src" | "$CXX" -std=c++20 -I"$include" -M -x c++ - |
    grep -o '/include/boost/[^/ ]*')
  for entry in "$include"/boost/*; do
    grep -qxF "/include/boost/${entry##*/}" <<<"$used" || rm -r "$entry"
  done
}

# Transformers and what it needs, less the compiled packages, which would fit one interpreter only.
fetch_transformers() {
  local wanted
  wanted=$(requirements test | grep "^$OFFLINE_TRANSFORMERS")
  "$VENV/bin/python" -m pip download --quiet --only-binary :all: --dest "$OFFLINE/wheels" \
    "$wanted" || fail "could not fetch $wanted"
  find "$OFFLINE/wheels" -type f ! -name '*-none-any.whl' -delete
  rm -f "$OFFLINE"/wheels/pydantic-*  # It works only with its own release of a compiled package.
}

prepare_offline() {
  setup_tools
  rm -rf "$OFFLINE"
  echo "Fetching C++ libraries"
  # This machine's own libraries are hidden, since the other one may lack them.
  unset $(compgen -e | grep -x 'PAGEDKV_.*_DIR')
  silently cmake -S "$ROOT" -B "$OFFLINE/build" -G Ninja -DPAGEDKV_DEPS_DIR="$OFFLINE" \
    "${OFFLINE_OPTIONS[@]}" -DPAGEDKV_CUDA=OFF -DPython_EXECUTABLE="$VENV/bin/python" \
    -DCMAKE_IGNORE_PREFIX_PATH='/;/usr;/usr/local' || fail "could not fetch them"
  rm -rf "$OFFLINE/build" "$OFFLINE"/*/conda-meta
  trim_boost

  echo "Fetching Python packages"
  local packages size
  mapfile -t packages < <({ requirements base && requirements test; } |
    grep -E "^$OFFLINE_PACKAGES")
  "$VENV/bin/python" -m pip install --quiet --no-compile --target "$OFFLINE/python" \
    "${packages[@]}" || fail "could not fetch ${packages[*]}"
  fetch_transformers
  offline_stamp >"$OFFLINE/prepared"
  size=$(du -sm "$OFFLINE" | cut -f1)
  ((size < OFFLINE_MOST_MIB)) ||
    fail "${OFFLINE#"$ROOT"/} is complete, but its $size MiB are not under $OFFLINE_MOST_MIB"
  echo "Bring ${OFFLINE#"$ROOT"/} ($size MiB) along with the checkout."
}
