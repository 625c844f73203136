#pragma once

#include <span>

#include "schedules/emitter.h"
#include "schedules/schedule.h"

namespace fuseline::backend {

/// The one kernel of a group, whose nests are `members`. See `groups.h`.
std::pair<Emitter::Finished, Work> schedule_group(const Group& group, std::span<const Nest> members,
                                                  Sequence& program,
                                                  const Emitter::Settings& settings);

}  // namespace fuseline::backend
