#pragma once

// The tiles in which a run of nests can be computed as a group.

#include <optional>
#include <span>

#include "schedules/footprint.h"
#include "schedules/groups.h"

namespace fuseline::backend {

/// For each buffer, the last nest that reads it. That is after all nests for a buffer that the
/// caller or control flow sees, or that is written more than once.
std::vector<int> last_readers(const Sequence& program, const std::vector<Footprint>& footprints);

/// The group of `nests`, which start at the number `first`, with the smallest tiles that it can
/// have. There is none if a row of one of them needs all the rows of an earlier one.
std::optional<Group> smallest_tiling(std::span<const Footprint> nests, int first,
                                     const std::vector<int>& last_readers);

/// `group` with tiles of `factor` times the size.
Group with_larger_tiles(Group group, int64_t factor);

}  // namespace fuseline::backend
