mekong_library(planner SOURCES planner.cc DEPS mekong_model_proto)
