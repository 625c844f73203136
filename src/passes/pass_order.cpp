#include "fuseline/passes/pass_order.h"

namespace fuseline::passes {

std::optional<std::pair<size_t, size_t>> find_misordered(size_t count,
                                                         const MayPrecede& may_precede) {
  for (size_t early = 0; early < count; ++early) {
    for (size_t late = early + 1; late < count; ++late) {
      if (!may_precede(early, late)) return std::pair(early, late);
    }
  }
  return std::nullopt;
}

PassOrder order_passes(size_t count, const MayPrecede& may_precede) {
  PassOrder order;
  std::vector<std::vector<size_t>> waiting_for(count);
  std::vector<size_t> awaited(count);
  for (size_t pass = 0; pass < count; ++pass) {
    for (size_t other = 0; other < count; ++other) {
      if (other == pass || may_precede(pass, other)) continue;
      waiting_for[other].push_back(pass);
      ++awaited[pass];
    }
    if (awaited[pass] == 0) order.sorted.push_back(pass);
  }

  // The end of the result is the queue of passes that are ready.
  for (size_t next = 0; next < order.sorted.size(); ++next) {
    for (const size_t pass : waiting_for[order.sorted[next]]) {
      if (--awaited[pass] == 0) order.sorted.push_back(pass);
    }
  }
  for (size_t pass = 0; pass < count; ++pass) {
    if (awaited[pass] > 0) order.stuck.push_back(pass);
  }
  return order;
}

}  // namespace fuseline::passes
