# shellcheck shell=bash
# The conda-forge environments under .env, for ./run, which sets $root.
: "${root:?}"
environments=$(realpath -m "$root/.env")

fetch_micromamba() {
  local version=2.9.0-0 platform checksum
  case $(uname -m) in
    x86_64) platform=linux-64 checksum=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3 ;;
    aarch64) platform=linux-aarch64 checksum=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7 ;;
    *) echo "run: Mekong needs Linux on x86-64 or AArch64" >&2 && exit 1 ;;
  esac
  local download=$environments/micromamba.download
  curl --fail --location --create-dirs --output "$download" \
    "https://github.com/mamba-org/micromamba-releases/releases/download/$version/micromamba-$platform"
  sha256sum --check --quiet <<<"$checksum  $download"
  install -D "$download" "$environments/bin/micromamba"
}

# keep_licenses PREFIX: packages leave these in micromamba's cache, which may be emptied before we package them.
keep_licenses() {
  local package
  mkdir -p "$1/licenses"
  sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$1"/conda-meta/*.json | while read -r package; do
    [[ ! -d $package/info/licenses ]] || cp -rT "$package/info/licenses" "$1/licenses/${package##*/}"
  done
}

# use_environment NAME FILE: installs FILE unless .env/NAME already holds it, and puts it on PATH.
use_environment() {
  local prefix=$environments/$1 stamp action=create
  stamp=$prefix/installed-$(sha256sum <"$2" | head -c 16)
  if [[ ! -f $stamp ]]; then
    [[ ! -d $prefix/conda-meta ]] || action=install
    PATH=$PATH:$environments/bin
    command -v micromamba >/dev/null || fetch_micromamba
    echo "run: installing the $1 environment" >&2
    micromamba "$action" --yes --quiet --prefix "$prefix" --file "$2" >&2
    keep_licenses "$prefix"
    touch "$stamp"
  fi
  [[ -d $prefix/licenses ]] || keep_licenses "$prefix"  # an older Mekong installed it
  # The build environment stays first, so that its compiler and libraries win.
  export PATH=$environments/build/bin:$prefix/bin:$PATH
}

# CUDA and NCCL come from the host's toolkit, else from conda-forge.
use_cuda() {
  command -v nvcc >/dev/null || use_environment cuda "$root/kernels/cuda/environment.yml"
}

export CMAKE_PREFIX_PATH=$environments/build
export CC=gcc CXX=g++ CUDAHOSTCXX=g++
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root
export CMAKE_EXPORT_COMPILE_COMMANDS=ON
