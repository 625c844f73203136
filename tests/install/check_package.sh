#!/usr/bin/env bash
# Installs the build folder $1, moves the result, and builds and runs a program against it. The
# other arguments go to CMake for that program.
set -euo pipefail

project=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/first" >/dev/null
cd "$scratch"
mv first "the prefix"
diff -r "the prefix/include" "$project/../../include"
cmake -S "$project" -B build -DCMAKE_PREFIX_PATH="$PWD/the prefix" "${@:2}"
cmake --build build
FUSELINE_CACHE_DIR=kernels build/outside
FUSELINE_CACHE_DIR=kernels "the prefix/bin/fuseline" run square.ir --check
