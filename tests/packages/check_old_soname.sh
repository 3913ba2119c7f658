#!/usr/bin/env bash
# PREFIX [BUILD]: runs programs that were linked to libpagedkv.so.0.1 on the shared installation in
# PREFIX. One in C must work, and one in C++ must stop in the loader. Given the BUILD folder of that
# installation, this also installs it over a 0.1, which must be left in place.
set -euo pipefail
fail() { echo "$*" >&2 && exit 1; }

root=$(realpath "$(dirname "$0")/../..")
prefix=$(realpath "$1")
libraries=$(dirname "$prefix"/lib*/libpagedkv.so)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# This stands in for 0.1: it has that soname, and the symbols that the two programs use.
cc -c -I"$prefix/include" "$root/examples/endless_chat.c" -o "$work/chat.o"
echo '#include <pagedkv/build_info.h>
int main() { return pagedkv::build_info().version.empty(); }' |
  c++ -std=c++20 -c -I"$prefix/include" -x c++ - -o "$work/info.o"
nm --undefined-only --format=just-symbols "$work"/{chat,info}.o | grep -E '^(_ZN7)?pagedkv' |
  sed 's/.*/void &(void) {}/' |
  cc -shared -fPIC -x c - -Wl,-soname,libpagedkv.so.0.1 -o "$work/libpagedkv.so.0.1.0"
cc "$work/chat.o" "$work/libpagedkv.so.0.1.0" -o "$work/chat"
c++ "$work/info.o" "$work/libpagedkv.so.0.1.0" -o "$work/info"

LD_LIBRARY_PATH=$libraries cmake -DCHAT="$work/chat" -P "$root/tests/c/endless_chat.cmake"
if said=$(LD_LIBRARY_PATH=$libraries "$work/info" 2>&1); then fail "a C++ program of 0.1 ran"; fi
[[ $said == *"undefined symbol: _ZN7pagedkv"* ]] || fail "a C++ program of 0.1 said: $said"

if (($# > 1)); then
  old=$work/old/${libraries#"$prefix/"}
  install -D -t "$old" "$work/libpagedkv.so.0.1.0"
  ln -s libpagedkv.so.0.1.0 "$old/libpagedkv.so.0.1"
  cmake --install "$2" --prefix "$work/old" >/dev/null
  PATH=$PATH:/sbin ldconfig -n "$old"
  cmp "$old/libpagedkv.so.0.1" "$work/libpagedkv.so.0.1.0" || fail "installing replaced 0.1"
fi
echo "C programs of 0.1 run, and C++ programs of 0.1 stop in the loader"
