#pragma once

namespace mekong::kernels {

// Two ops in a row, the second of which reads the first's output. A backend may run them as one kernel, which
// writes all that they would, with the same bits.
template <class First, class Second>
struct Fused {
  First first;
  Second second;
};

}  // namespace mekong::kernels
