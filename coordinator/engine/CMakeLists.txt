mekong_library(engine
  SOURCES draft_policy.cc embedding_cache.cc engine.cc options.cc prefix_cache.cc roster.cc scheduler.cc
          snapshot_plan.cc step_builder.cc
  DEPS mekong_model_proto mekong_step_proto absl::any_invocable)
