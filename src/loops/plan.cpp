#include "loops/plan.h"

#include <fmt/core.h>

#include <unordered_map>

#include "loops/emitter.h"
#include "loops/fusion.h"
#include "loops/memory_plan.h"
#include "loops/offsets.h"
#include "loops/work.h"
#include "support/ranges.h"

namespace fuseline::loops {
namespace {

/// In cycles times the bytes of a vector. A call of less, about 35 µs, stays on its caller. Its
/// data would take longer to move between the cores than they save, and a worker that sleeps would
/// hold it up.
constexpr double kLeastSharedWork = 128'000.0 * 64;

struct Schedule {
  std::string name;
  void (*emit)(Emitter&);
};

Schedule schedule_for(const Nest& nest, const Target& target) {
  if (nest.sorting) return {"sort", schedule_sort};
  if (nest.attention) return {"attention", schedule_attention};
  if (nest.convolution) {
    if (nest.convolution->is_depthwise) return {"depthwise", schedule_depthwise};
    if (!target.exact && winograd_pays(nest)) return {"winograd", schedule_winograd};
    return {"convolution", schedule_matmul};
  }
  if (nest.contraction) return {"matmul", schedule_matmul};
  if (nest.row_axes) return {"reduction", schedule_reduction};
  return {"element-wise", schedule_elementwise};
}

Check describe_check(const Node* origin) {
  const Primitive primitive = Primitive::of(*origin);
  return {primitive.kind == Primitive::Kind::kMap ? std::string(kZeroDivisionError)
                                                  : primitive.complaint,
          origin->source.scope, whereabouts(origin->source)};
}

/// Finds a place for each buffer that a step uses.
std::map<int, Location> locate(const std::vector<std::vector<int>>& uses,
                               const std::vector<Buffer>& buffers, int inputs, Plan& plan) {
  std::map<int, Location> locations;
  std::map<int, size_t> temporaries;
  std::vector<Lifetime> lifetimes;
  for (int step = 0; step < std::ssize(uses); ++step) {
    for (const int index : uses[step]) {
      const Buffer& buffer = buffers[index];
      if (buffer.kind == Buffer::Kind::kTemporary) {
        const auto [place, is_new] = temporaries.try_emplace(index, lifetimes.size());
        if (is_new) lifetimes.push_back({buffer.elements * size_of(buffer.dtype), step, step});
        lifetimes[place->second].last = step;
      } else if (buffer.kind != Buffer::Kind::kConstant) {
        locations[index] = {Location::Kind::kArgument,
                            buffer.index + (buffer.kind == Buffer::Kind::kOutput ? inputs : 0)};
      } else if (locations
                     .try_emplace(index,
                                  Location{Location::Kind::kConstant, std::ssize(plan.constants)})
                     .second) {
        plan.constants.push_back(buffer.constant);
      }
    }
  }

  const ArenaLayout arena = plan_arena(lifetimes);
  plan.arena_bytes = arena.bytes;
  for (const auto& [index, place] : temporaries)
    locations[index] = {Location::Kind::kArena, arena.offsets[place]};
  return locations;
}

}  // namespace

Plan make_plan(const Graph& primitives, const Target& target) {
  FusedGraph fused = fuse(primitives);
  Plan plan;
  std::unordered_map<std::string, int> kernels;
  std::vector<std::vector<int>> uses;
  double cycles = 0;
  for (const Nest& nest : fused.nests) {
    Emitter emitter(nest, fused.buffers, target);
    const auto [name, emit] = schedule_for(nest, target);
    emit(emitter);
    emitter.start_next_kernel();
    for (KernelBuilder& built : emitter.earlier) {
      const bool is_last = &built == &emitter.earlier.back();
      const auto moved = mapped(hoist_offsets(built.kernel),
                                [](int64_t bytes) { return Location{.offset = bytes}; });
      const auto [place, is_new] = kernels.try_emplace(built.kernel.str(), plan.kernels.size());
      if (is_new) plan.kernels.push_back(std::move(built.kernel));
      plan.steps.push_back(
          {place->second,
           moved,
           mapped(built.checks, describe_check),
           {is_last ? name : name + " input", nest.nodes, is_last ? count_operations(nest) : 0,
            count_bytes(nest, fused.buffers, built.buffers)}});
      uses.push_back(std::move(built.buffers));
      cycles += static_cast<double>(built.cycles);
    }
  }

  for (Kernel& kernel : plan.kernels) {
    if (cycles * target.vector_bytes < kLeastSharedWork && kernel.items.is_constant())
      kernel.grain = std::max<int64_t>(kernel.items.constant_term(), 1);
  }

  const auto locations =
      locate(uses, fused.buffers, static_cast<int>(primitives.inputs().size()), plan);
  for (size_t step = 0; step < uses.size(); ++step) {
    for (size_t index = 0; index < uses[step].size(); ++index) {
      Location& parameter = plan.steps[step].parameters[index];
      const Location& buffer = locations.at(uses[step][index]);
      parameter = {buffer.kind, buffer.position, parameter.offset};
    }
  }
  return plan;
}

std::string Plan::str() const {
  constexpr std::string_view kPlaces[] = {"argument", "constant", "arena"};
  std::string text = fmt::format("plan, with an arena of {} bytes:\n", arena_bytes.str());
  for (const Step& step : steps) {
    text += fmt::format(
        "  kernel{}({})  # {}\n", step.kernel,
        join(step.parameters,
             [&](const Location& location) {
               return fmt::format(
                   "{}[{}]{}", kPlaces[static_cast<int>(location.kind)], location.position.str(),
                   location.offset == 0 ? "" : fmt::format(" + {}", location.offset));
             }),
        step.work.schedule);
  }
  for (size_t index = 0; index < kernels.size(); ++index) {
    text += fmt::format("\nkernel{}:\n{}", index, kernels[index].str());
  }
  return text;
}

}  // namespace fuseline::loops
