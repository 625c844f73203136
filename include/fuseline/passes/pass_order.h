#pragma once

// Ordering constraints, on passes that are known by their positions in a list.

#include <cstddef>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace fuseline::passes {

/// Whether the pass at the first position may run before the one at the second.
using MayPrecede = std::function<bool(size_t, size_t)>;

/// The first two of `count` passes that stand in the wrong order, if there are any.
std::optional<std::pair<size_t, size_t>> find_misordered(size_t count,
                                                         const MayPrecede& may_precede);

struct PassOrder {
  std::vector<size_t> sorted;
  std::vector<size_t> stuck;  ///< The passes that lie on a cycle, or wait for one that does.
};

/// Sorts `count` passes so that each comes after those it may not precede: first ready, first out.
PassOrder order_passes(size_t count, const MayPrecede& may_precede);

}  // namespace fuseline::passes
