# Gathers what scripts/gpu-check needs on a machine without a network. Sourced after setup.sh.

OFFLINE=$ROOT/.deps/offline
# What is built there.
OFFLINE_OPTIONS=(-DPAGEDKV_BUILD_TESTS=ON -DPAGEDKV_BUILD_PYTHON=ON -DPAGEDKV_BUILD_COMMAND=OFF
  -DPAGEDKV_BUILD_EXAMPLES=OFF -DPAGEDKV_INSTALL=OFF -DPAGEDKV_VALKEY=OFF)
# All in pure Python, so they serve any interpreter.
OFFLINE_PACKAGES='(markdown-it-py|nanobind|pytest|tabulate)[<=>]'
# Its wheels stay zipped, since they unpack to several times their size.
OFFLINE_TRANSFORMERS='transformers=='
OFFLINE_MOST_MIB=50

# Changes with the versions wanted.
offline_stamp() {
  grep -E "\"($OFFLINE_PACKAGES|$OFFLINE_TRANSFORMERS)" "$ROOT/pyproject.toml" |
    cat - "$ROOT/cmake/Pins.cmake" | cksum
}

is_prepared() { [[ -f $OFFLINE/prepared && $(<"$OFFLINE/prepared") == "$(offline_stamp)" ]]; }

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
  silently cmake -DPAGEDKV_DEPS_DIR="$OFFLINE" -DPAGEDKV_BUILD_TESTS=ON \
    -P "$ROOT/cmake/Gather.cmake" || fail "could not fetch them"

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
