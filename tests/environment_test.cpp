// What holds for all the C++ tests.

#include <cstdlib>

namespace {

/// They leave the user's kernel cache alone.
const int kCacheIsOff = setenv("FUSELINE_CACHE_MB", "0", 1);

}  // namespace
