#!/usr/bin/env bash
# Packs the GPU check into dist/mekong-gpu-check.tar.xz, for a host with no network: `./run exec tests/gpu/pack.sh`
set -euo pipefail
cd "$(dirname "$0")/../.."

programs=(bin/{mekong,mekong-worker} tests/bin/mekong-worker-fibers)
programs+=(tests/bin/{gpu,fiber}_{ops_test,nccl_test,benchmark,ptx_probe})
./run build-cuda "${programs[@]}"

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
pack=$staging/mekong-gpu-check
mkdir -p "$pack"/build/{bin,lib,tests/bin} dist
git ls-files -z pyproject.toml demo/model ':!*.safetensors' 'tests/support/*.py' 'tests/gpu/*.py' tests/gpu/one_gpu_worker.sh |
  xargs -0 cp --parents -t "$pack"

# The host brings its own C library, CUDA driver and NCCL.
for program in "${programs[@]}"; do
  strip -o "$pack/build/$program" "build-cuda/$program"
  # shellcheck disable=SC2016 # the loader expands these
  patchelf --force-rpath --set-rpath '$ORIGIN/../lib:$ORIGIN/../../lib' "$pack/build/$program"
  ldd "build-cuda/$program"
done | awk '$3 ~ /\.env\/build\// { print $3 }' | sort -u | xargs cp -t "$pack/build/lib"
strip --strip-unneeded "$pack"/build/lib/*

pip install --quiet --no-deps --no-compile --target "$pack/packages" --only-binary :all: --platform any \
  fla-core==0.6.0 'einops==0.8.*'

archive=dist/mekong-gpu-check.tar.xz
XZ_OPT=-T0 tar -cJf "$archive" -C "$staging" mekong-gpu-check
du -h "$archive"
(($(stat -c %s "$archive") <= 40 * 1024 * 1024)) || { echo "pack: the archive is over 40 MiB" >&2 && exit 1; }
