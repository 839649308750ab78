// Linked into a copy of mekong-worker, which then computes as on a processor without AVX-512.
#include "hwy/targets.h"

namespace {

[[gnu::constructor]] void KeepToAvx2() {
  hwy::DisableTargets(HWY_AVX2 - 1);
}  // better targets have lower bits

}  // namespace
