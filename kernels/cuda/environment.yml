# For a host without the CUDA toolkit. `./run` installs this into .env/cuda when it needs nvcc.
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-tools
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvtx-dev
  - nccl=2.29
