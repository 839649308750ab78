#!/usr/bin/env bash
# Builds the libFuzzer targets with the address and undefined-behaviour sanitizers, and runs each for a while.
#
#   ./run exec tests/fuzz/run.sh [SECONDS [checkpoint|reply|template|tokenizer]...]
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-30}
names=("${@:2}")
((${#names[@]})) || names=(checkpoint reply template tokenizer)

# Clang borrows GCC's library. Abseil's containers must keep the layout that its library was built with.
flags=(--gcc-install-dir="$(dirname "$(g++ -print-libgcc-file-name)")" --sysroot="$(g++ -print-sysroot)"
  -isystem "$CMAKE_PREFIX_PATH/include" -DNDEBUG_SANITIZER -w -gline-tables-only
  "-fsanitize=fuzzer-no-link,address,undefined" -fno-sanitize-recover=all)
libraries=$CMAKE_PREFIX_PATH/lib
cmake -S . -B build-fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_TYPE=Fuzz \
  -DCMAKE_CXX_FLAGS="${flags[*]}" -DCMAKE_EXE_LINKER_FLAGS="-L$libraries -Wl,-rpath,$libraries"
ninja -C build-fuzz -j "${MEKONG_JOBS:-$(nproc)}" "${names[@]/%/_fuzzer}"
python -m tests.fuzz.seeds build-fuzz/corpus

for name in "${names[@]}"; do
  "build-fuzz/bin/${name}_fuzzer" -max_total_time="$seconds" -timeout=20 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
    -artifact_prefix=build-fuzz/ "build-fuzz/corpus/$name"
done
