mekong_library(kernels_cpu
  SOURCES
    context.cc
    thread_pool.cc
  DEPS hwy::hwy)
