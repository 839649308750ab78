// The figures of a load, over the requests that succeeded.
#pragma once

#include <string>

#include "cli/bench_load.h"

namespace mekong::cli {

std::string ReportAsTable(const LoadTrace& trace);
std::string ReportAsJson(const LoadTrace& trace);

}  // namespace mekong::cli
