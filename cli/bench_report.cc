#include "cli/bench_report.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace mekong::cli {
namespace {

constexpr std::array kStatistics = {"mean", "p50", "p90", "p99", "max"};

struct Latency {
  const char* key;
  const char* label;
  std::vector<double> seconds;

  // kStatistics in milliseconds, of at least one sample. Percentiles are by nearest rank.
  std::array<double, kStatistics.size()> Statistics() const {
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    const auto percentile = [&](size_t percent) { return 1e3 * sorted[(percent * sorted.size() - 1) / 100]; };
    const double mean = 1e3 * std::accumulate(sorted.begin(), sorted.end(), 0.0) / sorted.size();
    return {mean, percentile(50), percentile(90), percentile(99), percentile(100)};
  }
};

std::array<Latency, 4> Latencies(const LoadTrace& trace) {
  std::array<Latency, 4> latencies = {{{"time_to_first_token_ms", "time to first token"},
                                       {"time_per_token_ms", "time per token"},
                                       {"message_gap_ms", "gap between messages"},
                                       {"request_ms", "whole request"}}};
  auto& [first_token, per_token, gap, whole] = latencies;
  for (const RequestTrace& request : trace.requests) {
    const std::vector<double>& arrivals = request.arrivals;
    if (!request.status.ok() || arrivals.empty()) continue;
    first_token.seconds.push_back(arrivals.front() - request.sent);
    whole.seconds.push_back(arrivals.back() - request.sent);
    if (request.later_tokens > 0)
      per_token.seconds.push_back((arrivals.back() - arrivals.front()) / request.later_tokens);
    for (size_t i = 1; i < arrivals.size(); ++i) gap.seconds.push_back(arrivals[i] - arrivals[i - 1]);
  }
  return latencies;
}

struct Totals {
  explicit Totals(const LoadTrace& trace) {
    for (const RequestTrace& request : trace.requests) {
      ++(request.status.ok() ? completed : failed);
      prompt += request.usage.prompt_tokens();
      cached += request.usage.cached_tokens();
      output += request.usage.completion_tokens();
      drafts += request.usage.draft_tokens();
      accepted += request.usage.accepted_draft_tokens();
    }
  }

  int64_t completed = 0, failed = 0;                                     // requests
  int64_t prompt = 0, cached = 0, output = 0, drafts = 0, accepted = 0;  // tokens
};

double Ratio(int64_t part, int64_t whole) { return whole == 0 ? 0 : 1.0 * part / whole; }

}  // namespace

std::string ReportAsTable(const LoadTrace& trace) {
  const Totals totals(trace);
  std::string table = absl::StrFormat(
      "requests       %d in %.2f s, %.2f a second; %d failed\n"
      "prompt tokens  %d, %.1f a second; %.1f%% from the cache\n"
      "output tokens  %d, %.1f a second\n"
      "drafts         %d, %.1f%% accepted; %.2f tokens a step\n\n%-22s",
      totals.completed, trace.seconds, totals.completed / trace.seconds, totals.failed, totals.prompt,
      totals.prompt / trace.seconds, 100 * Ratio(totals.cached, totals.prompt), totals.output,
      totals.output / trace.seconds, totals.drafts, 100 * Ratio(totals.accepted, totals.drafts),
      Ratio(totals.output, totals.output - totals.accepted), "milliseconds");
  for (const char* statistic : kStatistics) absl::StrAppendFormat(&table, "%11s", statistic);
  for (const Latency& latency : Latencies(trace)) {
    if (latency.seconds.empty()) continue;
    absl::StrAppendFormat(&table, "\n%-22s", latency.label);
    for (const double value : latency.Statistics()) absl::StrAppendFormat(&table, "%11.2f", value);
  }
  return table;
}

std::string ReportAsJson(const LoadTrace& trace) {
  const Totals totals(trace);
  nlohmann::ordered_json report = {{"completed_requests", totals.completed},
                                   {"failed_requests", totals.failed},
                                   {"seconds", trace.seconds},
                                   {"requests_per_second", totals.completed / trace.seconds},
                                   {"prompt_tokens", totals.prompt},
                                   {"prompt_tokens_per_second", totals.prompt / trace.seconds},
                                   {"cached_tokens", totals.cached},
                                   {"output_tokens", totals.output},
                                   {"output_tokens_per_second", totals.output / trace.seconds},
                                   {"draft_tokens", totals.drafts},
                                   {"accepted_draft_tokens", totals.accepted}};
  for (const Latency& latency : Latencies(trace)) {
    auto& entry = report[latency.key];  // null without samples
    if (latency.seconds.empty()) continue;
    const auto values = latency.Statistics();
    for (size_t i = 0; i < values.size(); ++i) entry[kStatistics[i]] = values[i];
  }
  return report.dump(2);
}

}  // namespace mekong::cli
