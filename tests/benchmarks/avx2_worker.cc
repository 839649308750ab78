// Linked into a copy of mekong-worker, which then computes as on a processor without AVX-512.
#include "hwy/targets.h"

namespace {

[[gnu::constructor]] void KeepToAvx2() { hwy::SetSupportedTargetsForTest(HWY_AVX2); }

}  // namespace
