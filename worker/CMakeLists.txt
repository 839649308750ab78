# A program that links this adds a CUDA backend: mekong_kernels_cuda, or its twin on host fibers.
mekong_library(worker
  SOURCES
    executor.cc
    group.cc
    hardware.cc
    layers.cc
    model.cc
    pass_builder.cc
    residual_stream.cc
    runner.cc
    slots.cc
    staging.cc
    step_outputs.cc
    token_sampler.cc
  DEPS mekong_kernels_cpu mekong_planner mekong_step_proto mekong_ucc mekong_weight_loader)
mekong_library(weight_loader SOURCES weight_loader.cc DEPS mekong_checkpoint)
