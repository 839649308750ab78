// The server's metrics, in Prometheus's text format.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "coordinator/cluster/membership.h"
#include "coordinator/engine/stats.h"
#include "coordinator/front/metrics.h"

namespace mekong::coordinator {

struct ServerStats {
  EngineStats engine;
  std::vector<RankStatus> ranks;
};

// Every series is labelled with `model_name`. `read` is called for each scrape.
std::unique_ptr<Metrics> MakePrometheusMetrics(const std::string& model_name,
                                               std::function<ServerStats()> read);

}  // namespace mekong::coordinator
