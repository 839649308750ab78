#!/usr/bin/env bash
# Runs tests on the programs in build-KIND, and fails if a test does or if any process reports anything.
# `./run sanitize` calls this once they are built.
#
#   run.sh address|thread [PYTEST ARGUMENT...]     with arguments, only the tests that those select
set -euo pipefail
cd "$(dirname "$0")/../.."
kind=$1
shift
folder=$PWD/build-$kind
reports=$folder/reports

export MEKONG_BIN=$folder/bin MEKONG_SANITIZER=$kind
# Tests that ask for more memory than there is expect a null pointer.
common="log_path=$reports/report:log_exe_name=1:allocator_may_return_null=1"
export ASAN_OPTIONS=$common UBSAN_OPTIONS=$common:print_stacktrace=1 TSAN_OPTIONS=$common:second_deadlock_stack=1

if [[ $kind == address ]]; then
  mistakes=(use-after-free overflow leak) programs=. suites=(tests)
else
  mistakes=(wrong-mutex callback-race) programs='^(engine|front|membership)$'
  suites=(tests/{cluster,engine,front,media} --ignore tests/cluster/test_package.py) # the worker is only a link
fi

for mistake in "${mistakes[@]}"; do
  rm -rf "$reports" && mkdir "$reports"
  "$folder/tests/bin/planted" "$mistake"
  grep -rq planted.cc "$reports" || { echo "the planted $mistake was not reported" >&2 && exit 1; }
done
rm -rf "$reports" && mkdir "$reports"

status=0
if (($# == 0)); then
  ctest --test-dir "$folder" --output-on-failure -j "${MEKONG_JOBS:-$(nproc)}" -R "$programs" || status=1
  set -- "${suites[@]}"
fi
pytest -m 'not full and not manual' "$@" || status=1
if compgen -G "$reports/*" >/dev/null; then
  tail -v -n +1 "$reports"/*
  status=1
fi
exit $status
