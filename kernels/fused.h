#pragma once

namespace mekong::kernels {

// Two ops in a row. The second reads the first's output, and writes none of its inputs. A backend may run
// them as one kernel, which writes all that they would, with the same bits.
template <class First, class Second>
struct Fused {
  First first;
  Second second;
};

}  // namespace mekong::kernels
