// run_steps FOLDER RANKS cpu|fibers stands in for the coordinator. Standard input is lines of JSON: Limits,
// and then Steps. The pages of a state are written first, and then each StepResult likewise.
#include <iostream>
#include <string>

#include "google/protobuf/json/json.h"
#include "tests/worker/ranks.h"

using namespace mekong;  // NOLINT

template <class Message>
bool Read(Message& message) {
  std::string line;
  if (!std::getline(std::cin, line)) return false;
  message.Clear();
  CHECK_OK(google::protobuf::json::JsonStringToMessage(line, &message));
  return true;
}

int main(int argc, char** argv) {
  CHECK_EQ(argc, 4);
  std::ios::sync_with_stdio(false);
  const bool fibers = std::string(argv[3]) == "fibers";
  worker::RunnerOptions options{.device = fibers ? worker::DeviceType::kCuda : worker::DeviceType::kCpu,
                                .threads = 1,
                                .cache_bytes = 256 << 20,
                                .host_cache_bytes = 0};
  CHECK(Read(options.limits));
  worker::Ranks ranks(checkpoint::Open(argv[1]).value(), std::stoi(argv[2]), options);
  std::cout << ranks.pages_per_state() << '\n' << std::flush;
  for (wire::Step step; Read(step);) {
    std::string result;
    CHECK_OK(google::protobuf::json::MessageToJsonString(ranks.Run(step), &result,
                                                         {.always_print_fields_with_no_presence = true}));
    std::cout << result << '\n' << std::flush;
  }
}
