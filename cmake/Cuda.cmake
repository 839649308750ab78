# Hopper gets its own code. Other GPUs take sm_80's, which the driver translates for those newer than Hopper.
set(CMAKE_CUDA_ARCHITECTURES 90a-real 80 CACHE STRING "The GPUs to build for")
enable_language(CUDA)
find_package(CUDAToolkit 13.0 REQUIRED)

set(CMAKE_CUDA_STANDARD 20)
# As on the host, a fused multiply-add is written where it is meant. A kernel that spills is reported.
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")
