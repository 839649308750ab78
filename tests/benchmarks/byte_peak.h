#pragma once

namespace mekong::benchmarks {

// Multiplies bytes in registers alone, on the instruction set of integer products. Returns the operations
// done.
double MultiplyBytesInRegisters(float seed);

}  // namespace mekong::benchmarks
