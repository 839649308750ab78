// The ids of the free pages, on the device and in host memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "kernels/cache_layout.h"

namespace mekong::coordinator {

using kernels::kPageTokens;

constexpr int PagesFor(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

using Pages = std::vector<int32_t>;

enum Tier { kDevice, kHost };

// Hands out the page that was freed last, else the lowest that was never used: a CPU worker commits memory
// only as it is touched.
class PagePool {
 public:
  PagePool(int device_pages, int host_pages)
      : tiers_{{{.next_unused = 0, .end = device_pages},
                {.next_unused = device_pages, .end = device_pages + host_pages}}} {}

  int Size(Tier tier) const { return tiers_[tier].end - (tier == kHost ? tiers_[kDevice].end : 0); }
  int Free(Tier tier) const {
    return tiers_[tier].freed.size() + tiers_[tier].end - tiers_[tier].next_unused;
  }

  Pages Take(Tier tier, int count) {
    CHECK_LE(count, Free(tier));
    FreeList& list = tiers_[tier];
    Pages pages(count);
    for (int32_t& page : pages) {
      if (list.freed.empty()) list.freed.push_back(list.next_unused++);
      page = list.freed.back();
      list.freed.pop_back();
    }
    return pages;
  }

  void Give(Tier tier, std::span<const int32_t> pages) {
    tiers_[tier].freed.insert(tiers_[tier].freed.end(), pages.rbegin(), pages.rend());
  }

 private:
  struct FreeList {
    Pages freed;
    int next_unused;
    int end;
  };

  std::array<FreeList, 2> tiers_;
};

}  // namespace mekong::coordinator
