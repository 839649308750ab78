mekong_library(planner SOURCES planner.cc DEPS mekong_model_proto)
mekong_library(ucc SOURCES ucc_communicator.cc DEPS PkgConfig::ucc)
