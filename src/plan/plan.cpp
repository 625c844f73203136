#include "plan/plan.h"

#include <fmt/core.h>

#include <map>

#include "loops/arena.h"
#include "tensor/bounded_sizes.h"

namespace fuseline::backend {
namespace {

/// When each buffer is needed. Time is counted in actions.
struct Liveness {
  explicit Liveness(const ScheduledProgram& program) : lifetimes(program.buffers.size()) {
    std::map<int, int> labels;
    for (int now = 0; now < std::ssize(program.actions); ++now) {
      const Action& action = program.actions[now];
      if (action.buffer >= 0) use(action.buffer, now);
      if (action.kind == Action::Kind::kLabel) labels[action.number] = now;
      if (action.kind == Action::Kind::kRepeat) keep_through_loop(labels.at(action.number), now);
      if (action.kind != Action::Kind::kRun) continue;
      for (const Step::Parameter& parameter : program.steps[action.number].parameters)
        use(parameter.buffer, now);
    }
  }

  void use(int buffer, int now) {
    if (!lifetimes[buffer]) {
      lifetimes[buffer] = {.first = now};
      used.push_back(buffer);
    }
    lifetimes[buffer].value().last = now;
  }

  /// What a loop takes from before its start is needed again in its next iteration.
  void keep_through_loop(int start, int end) {
    for (const int buffer : used) {
      Lifetime& lifetime = lifetimes[buffer].value();
      if (lifetime.first < start && lifetime.last >= start) lifetime.last = end;
    }
  }

  std::vector<std::optional<Lifetime>> lifetimes;
  std::vector<int> used;  ///< The buffers, in the order of their first uses.
};

}  // namespace

Plan plan_memory(PackedProgram program) {
  const Liveness liveness(program);
  Plan plan{std::move(program)};
  plan.locations.resize(plan.buffers.size());

  std::vector<int> temporaries;
  std::vector<Lifetime> lifetimes;
  for (const int index : liveness.used) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.kind == Buffer::Kind::kArgument) {
      plan.locations[index] = {Location::Kind::kArgument, buffer.argument};
    } else if (buffer.kind == Buffer::Kind::kTemporary) {
      temporaries.push_back(index);
      lifetimes.emplace_back(liveness.lifetimes[index].value()).bytes =
          greatest_size(buffer.bytes());
    } else {
      plan.locations[index] = {Location::Kind::kConstant, std::ssize(plan.constants)};
      plan.constants.push_back(buffer.constant);
    }
  }

  const ArenaLayout arena = plan_arena(lifetimes);
  for (size_t index = 0; index < temporaries.size(); ++index)
    plan.locations[temporaries[index]] = {Location::Kind::kArena, arena.offsets[index]};
  plan.arena_bytes = arena.bytes;
  for (const Kernel& kernel : plan.kernels)
    plan.scratch_bytes = std::max(plan.scratch_bytes, kernel.scratch_bytes);
  return plan;
}

std::string Plan::str() const {
  const auto location_text = [&](int buffer) {
    constexpr std::string_view kPlaces[] = {"argument", "constant", "arena"};
    const auto& [kind, position] = locations[buffer];
    return fmt::format("{}[{}]", kPlaces[static_cast<int>(kind)], position.str());
  };
  return fmt::format("plan, with an arena of {} bytes:\n{}", arena_bytes.str(),
                     steps_text(location_text));
}

}  // namespace fuseline::backend
