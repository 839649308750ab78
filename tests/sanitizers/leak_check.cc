// Our programs end with quick_exit, which would skip LeakSanitizer's check.
#include <sanitizer/lsan_interface.h>

#include <cstdlib>

[[maybe_unused]] static const int kRegistered = std::at_quick_exit(__lsan_do_leak_check);
