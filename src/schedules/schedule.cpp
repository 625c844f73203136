#include "schedules/schedule.h"

#include <fmt/core.h>

#include <set>
#include <unordered_map>

#include "fuseline/support/ranges.h"
#include "loops/offsets.h"
#include "schedules/emitter.h"
#include "schedules/group_kernel.h"
#include "schedules/winograd_choice.h"
#include "schedules/work.h"
#include "support/interrupt.h"

namespace fuseline::backend {
namespace {

/// In cycles times the bytes of a vector. A segment of less, about 35 µs, stays on its caller. Its
/// data would take longer to move between the cores than they save, and a worker that sleeps would
/// come too late.
constexpr double kLeastSharedWork = 128'000.0 * 64;

/// In a loop, the workers are awake and each has its part of the weights from the last iteration.
constexpr double kLeastSharedWorkInLoop = kLeastSharedWork / 8;

CheckMessage describe_check(const Node* origin) {
  const Primitive primitive = Primitive::of(*origin);
  return {primitive.kind == Primitive::Kind::kMap ? std::string(kZeroDivisionError)
                                                  : primitive.complaint,
          origin->source.scope, whereabouts(origin->source)};
}

/// Weights that several nests use, as the steps of a recurrence do, count once.
int64_t count_weight_bytes(const std::vector<Nest>& nests) {
  std::set<const void*> seen;
  int64_t bytes = 0;
  for (const Nest& nest : nests) {
    if (!nest.gemm || !nest.gemm->weights) continue;
    for (const Tensor& part : nest.gemm->weights->parts)
      bytes += seen.insert(part.address()).second ? part.numel() * size_of(part.dtype()) : 0;
  }
  return bytes;
}

class Scheduler {
 public:
  Scheduler(Sequence sequence, const std::vector<Nest>& nests, const Target& target, bool exact)
      : program_{std::move(sequence)},
        nests_(nests),
        settings_{target, exact, count_weight_bytes(nests)} {}

  ScheduledProgram run(const std::vector<Group>& groups) {
    for (const Action& action : program_.actions) {
      if (action.kind == Action::Kind::kLabel) labels_ = std::max(labels_, action.number + 1);
      if (action.kind == Action::Kind::kRepeat) loop_heads_.insert(action.number);
    }
    auto group = groups.begin();
    int next = 0;
    for (const Action& action : std::exchange(program_.actions, {})) {
      if (action.kind != Action::Kind::kRun) {
        end_segment();
        program_.actions.push_back(action);
        open_loops_ += action.kind == Action::Kind::kLabel && loop_heads_.contains(action.number);
        open_loops_ -= action.kind == Action::Kind::kRepeat;
      } else if (group != groups.end() && group->first_nest == action.number) {
        next = action.number + static_cast<int>(group->members.size());
        add_group(*group++);
      } else if (action.number >= next) {
        add_steps(nests_[action.number]);
      }
    }
    end_segment();
    return std::move(program_);
  }

 private:
  void add_steps(const Nest& nest) {
    throw_if_interrupted();
    for (const auto& [symbol, value] : nest.assignments) {
      if (!contains(program_.runtime_symbols, symbol)) program_.runtime_symbols.push_back(symbol);
      program_.actions.push_back({.kind = Action::Kind::kAssign, .symbol = symbol, .value = value});
    }

    KernelBuilder builder;
    Emitter emitter(nest, program_, builder, settings_);
    emitter.is_in_loop = open_loops_ > 0;
    schedule_nest(emitter);
    for (Emitter::Finished& kernel : emitter.kernels) {
      const auto bytes_of = [&](int buffer) { return count_bytes(emitter, buffer); };
      add_step(kernel, {kernel.name, source_nodes({&nest, 1}), 0,
                        mapped(kernel.builder.buffers, bytes_of)});
    }

    // Of several kernels, the one that takes longest counts as doing the arithmetic.
    const auto longest = std::ranges::max_element(emitter.kernels, {}, &Emitter::Finished::cycles);
    program_.steps.end()[longest - emitter.kernels.end()].work.operations =
        count_operations(emitter);
  }

  void add_step(Emitter::Finished& finished, Work work) {
    KernelBuilder& built = finished.builder;
    Step step{.checks = mapped(built.checks, describe_check), .work = std::move(work)};
    const std::vector<int64_t> offsets = hoist_offsets(built.kernel);
    for (size_t index = 0; index < offsets.size(); ++index)
      step.parameters.push_back({built.buffers[index], offsets[index]});
    program_.actions.push_back({Action::Kind::kRun, static_cast<int>(program_.steps.size())});
    program_.steps.push_back(std::move(step));
    pending_.push_back(std::move(built.kernel));
    pending_cycles_ += static_cast<double>(finished.cycles);
  }

  void add_group(const Group& group) {
    using enum Action::Kind;
    const auto members = std::span(nests_).subspan(group.first_nest, group.members.size());
    auto [kernel, work] = schedule_group(group, members, program_, settings_);
    if (group.tiles.is_constant()) return add_step(kernel, std::move(work));
    const int tiled = labels_++;
    const int done = labels_++;
    program_.actions.push_back({kJumpIfAtLeast, tiled, group.tiles, group.least_tiles});
    for (const Nest& nest : members) add_steps(nest);
    append(program_.actions, std::vector<Action>{{kJump, done}, {kLabel, tiled}});
    add_step(kernel, std::move(work));
    program_.actions.push_back({kLabel, done});
  }

  /// Decides whether the pending kernels are shared among threads, and merges those that are equal.
  void end_segment() {
    const bool is_small = pending_cycles_ * settings_.target.vector_bytes <
                          (open_loops_ > 0 ? kLeastSharedWorkInLoop : kLeastSharedWork);
    auto step = program_.steps.end() - std::ssize(pending_);
    for (Kernel& kernel : pending_) {
      if (is_small && kernel.items.is_constant())
        kernel.grain = std::max<int64_t>(kernel.items.constant_term(), 1);
      const auto [place, is_new] = numbers_.try_emplace(kernel.str(), program_.kernels.size());
      if (is_new) program_.kernels.push_back(std::move(kernel));
      (step++)->kernel = place->second;
    }
    pending_.clear();
    pending_cycles_ = 0;
  }

  ScheduledProgram program_;
  const std::vector<Nest>& nests_;
  Emitter::Settings settings_;
  int labels_ = 0;
  std::set<int> loop_heads_;  ///< The labels that loops go back to.
  int open_loops_ = 0;

  std::vector<Kernel> pending_;  ///< The kernels of the steps since the last branch or loop.
  double pending_cycles_ = 0;
  std::unordered_map<std::string, int> numbers_;  ///< The number of each kernel, by its text.
};

}  // namespace

void schedule_nest(Emitter& emitter) {
  const Nest& nest = emitter.nest;
  if (nest.sorting) return schedule_sort(emitter);
  if (nest.fourier) return schedule_fourier(emitter);
  if (nest.attention) return schedule_attention(emitter);
  if (nest.convolution && nest.convolution->is_depthwise) return schedule_depthwise(emitter);
  const int winograd =
      nest.convolution && !emitter.exact ? choose_winograd(nest, emitter.target) : 0;
  if (winograd > 0) return schedule_winograd(emitter, winograd);
  if (nest.gemm) return schedule_gemm(emitter);
  if (scatters_rows(emitter)) return schedule_scatter(emitter);
  nest.row_axes ? schedule_reduction(emitter) : schedule_elementwise(emitter);
}

IntExpr Work::total_bytes() const {
  IntExpr total;
  for (const IntExpr& count : bytes) total += count;
  return total;
}

std::string ScheduledProgram::steps_text(const Namer& buffer_text) const {
  const auto parameter_text = [&](const Step::Parameter& parameter) {
    return buffer_text(parameter.buffer) +
           (parameter.offset == 0 ? "" : fmt::format(" + {}", parameter.offset));
  };
  const auto step_text = [&](int index) {
    const Step& step = steps[index];
    return fmt::format("kernel{}({})  # {}", step.kernel, join(step.parameters, parameter_text),
                       step.work.schedule);
  };
  std::string text = actions_text(step_text, buffer_text);
  for (size_t index = 0; index < kernels.size(); ++index)
    text += fmt::format("\nkernel{}:\n{}", index, kernels[index].str());
  return text;
}

std::string ScheduledProgram::str() const {
  return buffers_text() + "\nprogram:\n" + steps_text(buffer_name);
}

ScheduledProgram schedule(GroupedProgram grouped, const Target& target, bool exact) {
  const std::vector<Nest> nests = std::move(grouped.nests);
  const std::vector<Group> groups = std::move(grouped.groups);
  return Scheduler(std::move(grouped), nests, target, exact).run(groups);
}

}  // namespace fuseline::backend
