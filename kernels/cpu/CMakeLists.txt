mekong_library(kernels_cpu
  SOURCES
    context.cc
    sampling.cc
    thread_pool.cc
  DEPS hwy::hwy)
