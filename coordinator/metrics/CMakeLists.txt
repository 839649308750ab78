mekong_library(metrics SOURCES prometheus_metrics.cc DEPS mekong_membership prometheus-cpp::core)
