#include "schedules/group_kernel.h"

#include <deque>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "loops/arena.h"
#include "loops/offsets.h"
#include "schedules/work.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

Span rows_of_tile(KernelBuilder& builder, const Group::Member& member, const IntExpr& tile) {
  const auto& [axis, rows] = member;
  const IntExpr start = tile * rows.step;
  if (!rows.overlaps() && provably_at_most(start + 1, axis.extent()))
    return {axis, 0, start, block_length(axis.extent(), rows.step, start)};

  // Both are counted in the largest unit that all bounds share, so that indices stay simple.
  int64_t unit = std::gcd(std::gcd(rows.step, rows.begin), rows.end);
  unit = std::gcd(unit, axis.extent().constant_term());
  for (const IntExpr::Term& term : axis.extent().terms()) unit = std::gcd(unit, term.coefficient);
  const IntExpr all = floor_div(axis.extent(), unit);
  const auto within = [&](int64_t row) { return min(all, max(0, floor_div(start + row, unit))); };
  const IntExpr first = builder.let(within(rows.begin), all + 1);
  const IntExpr count = builder.let(within(rows.end) - first, rows.length() / unit + 1);
  return {axis, 0, first * unit, count * unit};
}

/// A window takes the place of those that have been read for the last time.
ArenaLayout place_windows(const Group& group, const std::vector<Buffer>& buffers) {
  return plan_arena(mapped(group.windows, [&](const Group::Window& window) {
    const int64_t bytes = window.elements.length() * size_of(buffers[window.buffer].dtype);
    return Lifetime{bytes, window.writer, window.last_reader};
  }));
}

Work work_of(const std::deque<Emitter>& emitters, const std::vector<int>& parameters) {
  Work work{.bytes = Shape(parameters.size())};
  std::vector<std::string> names;
  for (const Emitter& emitter : emitters) {
    const std::string& name = emitter.kernels.front().name;
    if (!contains(names, name)) names.push_back(name);
    work.operations += count_operations(emitter);
    for (size_t index = 0; index < parameters.size(); ++index)
      work.bytes[index] = max(work.bytes[index], count_bytes(emitter, parameters[index]));
  }
  work.schedule = join(names, std::identity(), " + ");
  return work;
}

}  // namespace

std::pair<Emitter::Finished, Work> schedule_group(const Group& group, std::span<const Nest> members,
                                                  Sequence& program,
                                                  const Emitter::Settings& settings) {
  Target one_core = settings.target;
  one_core.cores = 1;
  const Emitter::Settings alone{one_core, settings.exact, settings.weight_bytes};

  Emitter::Finished whole{};
  KernelBuilder& builder = whole.builder;
  std::deque<Emitter> emitters;
  builder.items(group.tiles, [&](const IntExpr& tile) {
    const ArenaLayout places = place_windows(group, program.buffers);
    std::map<int, IntExpr> origins;
    for (const Group::Window& window : group.windows) {
      const TileRange& elements = window.elements;
      builder.seek_scratch(pin(places.offsets[origins.size()]));
      const int memory = builder.scratch(program.buffers[window.buffer].dtype, elements.length());
      builder.keep_in(memory, window.buffer);
      origins[memory] = tile * elements.step + elements.begin;
    }
    for (const Group::Member& member : group.members) {
      builder.seek_scratch(pin(places.bytes));
      Emitter& emitter = emitters.emplace_back(members[emitters.size()], program, builder, alone);
      emitter.tile_rows = rows_of_tile(builder, member, tile);
      schedule_nest(emitter);
      whole.cycles += emitter.kernels.front().cycles;
    }
    for (const auto& [memory, origin] : origins) move_origin(builder.kernel, memory, origin);
  });

  Work work = work_of(emitters, builder.buffers);
  work.nodes = source_nodes(members);
  return {std::move(whole), std::move(work)};
}

}  // namespace fuseline::backend
