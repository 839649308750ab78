// Linked into every program that runs under AddressSanitizer.
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>

#include <cstdlib>

// Protobuf's header marks a repeated field's spare room as off limits, and its library fills it unawares.
const char* __asan_default_options() { return "detect_container_overflow=0"; }

// Our programs end with quick_exit, which would skip the check for leaks.
[[maybe_unused]] static const int kRegistered = std::at_quick_exit(__lsan_do_leak_check);
