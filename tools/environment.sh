# shellcheck shell=bash
# The conda-forge environments under .env, for ./run, which sets $root.
: "${root:?}"
environments=$(realpath -m "$root/.env")

fetch_micromamba() {
  local version=MICROMAMBA_VERSION platform checksum
  case $(uname -m) in
    x86_64) platform=linux-64 checksum=MICROMAMBA_X86 ;;
    aarch64) platform=linux-aarch64 checksum=MICROMAMBA_ARM ;;
    *) echo "run: Mekong needs Linux on x86-64 or AArch64" >&2 && exit 1 ;;
  esac
  local archive=$environments/micromamba.tar.bz2
  curl --fail --location --create-dirs --output "$archive" \
    "https://github.com/mamba-org/micromamba-releases/releases/download/$version/micromamba-$platform.tar.bz2"
  sha256sum --check --quiet <<<"$checksum  $archive"
  tar -xjf "$archive" -C "$environments" bin/micromamba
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
    touch "$stamp"
  fi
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
