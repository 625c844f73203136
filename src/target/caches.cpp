#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "target/target.h"

namespace fuseline::backend {

// The processor that happens to be running is not asked. On a machine with two kinds of cores, its
// answer would change from run to run, and with it the order of sums.
Caches Caches::of_host(const Caches& typical) {
  Caches caches = typical;
  for (int index = 0;; ++index) {
    const auto open = [&](std::string_view name) {
      return std::ifstream(
          fmt::format("/sys/devices/system/cpu/cpu0/cache/index{}/{}", index, name));
    };
    int level = 0;
    std::string type;
    if (!(open("level") >> level) || !(open("type") >> type)) return caches;

    int64_t kibibytes = 0;
    int64_t line_bytes = 0;
    open("size") >> kibibytes;
    open("coherency_line_size") >> line_bytes;
    if (type == "Instruction" || kibibytes <= 0 || line_bytes <= 0) continue;
    if (level == 1) caches.line_bytes = line_bytes;
    if (level == 1) caches.l1_bytes = kibibytes << 10;
    if (level == 2) caches.l2_bytes = kibibytes << 10;
    // A larger last cache is shared among more cores, so no one core has more of it.
    if (level == 3) caches.l3_bytes = std::min(kibibytes << 10, typical.l3_bytes);
  }
}

}  // namespace fuseline::backend
