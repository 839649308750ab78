mekong_library(membership SOURCES membership.cc DEPS mekong_cluster_protocol)
mekong_library(cluster SOURCES prometheus_metrics.cc worker_port.cc
  DEPS mekong_cluster_grpc mekong_membership mekong_process prometheus-cpp::core)
