#!/usr/bin/env bash
# Formatting and static checks of every tracked file. `./run check` calls this once build/ is complete.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files -z '*.h' '*.cc' '*.cu' '*.cuh' '*.proto' | xargs -0 clang-format --dry-run --Werror
git grep -lzE '^(#!.*bash|# shellcheck shell)' | xargs -0 shellcheck --external-sources
ruff check --quiet
ruff format --check --quiet
git ls-files -z '*.py' ':!tests' | xargs -0 mypy --scripts-are-modules

# Our own translation units: the .cu files as the host-fiber build compiles them, and unity groups whole.
# Clang borrows GCC's library headers.
sed -n 's|.*"file": "\(.*\)".*|\1|p' build/compile_commands.json | grep -vE '/build/(cmake|generated)/' | sort -u |
  xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy -p build --quiet \
    --extra-arg=--gcc-install-dir="$(dirname "$(g++ -print-libgcc-file-name)")" \
    --extra-arg=-isystem"$(dirname "$(command -v g++)")/../include" \
    --extra-arg=--sysroot="$(g++ -print-sysroot)" --extra-arg=-w
