# A program that links this adds a CUDA backend: mekong_kernels_cuda, or its twin on host fibers.
mekong_library(worker
  SOURCES
    executor.cc
    group.cc
    hardware.cc
    layers.cc
    mask_maker.cc
    media_encoder.cc
    model.cc
    pass_builder.cc
    residual_stream.cc
    runner.cc
    slots.cc
    staging.cc
    step_outputs.cc
    token_sampler.cc
    vision_tower.cc
  DEPS mekong_constraints mekong_kernels_cpu mekong_planner mekong_step_proto mekong_ucc mekong_weight_loader)
mekong_library(constraints SOURCES constraints.cc DEPS mekong_grammar_codec mekong_step_proto)
mekong_library(weight_loader SOURCES weight_loader.cc DEPS mekong_checkpoint)

# The whole program but its CUDA backend, main() included.
mekong_library(worker_main SOURCES link.cc main.cc member.cc
  DEPS mekong_checkpoint mekong_cluster_grpc mekong_cluster_protocol mekong_locate mekong_process mekong_worker)
target_link_libraries(mekong_worker_main PRIVATE mekong_program)
add_executable(mekong-worker $<TARGET_OBJECTS:mekong_worker_main>)
target_link_libraries(mekong-worker PRIVATE mekong_worker_main mekong_kernels_cuda)
