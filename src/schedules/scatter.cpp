// Nests that write whole rows at indices, as `index_add` does.
//
//   for each part of the target, in parallel:
//     for each index, in order: if its row starts in this part:
//       for each vector of columns: compute and store
//
// So each row meets its values in the order of the indices, however many parts there are, and
// threads do not share lines of memory.

#include "fuseline/support/ranges.h"
#include "schedules/emitter.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// Each part reads all indices. It must have this much work to be worth that, and this many bytes
/// of a row for each index that it skips.
constexpr int64_t kLeastPartCycles = 64'000;
constexpr int64_t kLeastBytesPerPart = 32;

}  // namespace

bool scatters_rows(const Emitter& emitter) {
  const Nest& nest = emitter.nest;
  if (nest.stores.size() != 1 || nest.stores[0].offset.empty() || nest.axes.size() < 2)
    return false;
  const Shape columns{nest.axes.back()};
  return nest.row_axes == columns && !nest.has_passes() &&
         !emitter.varies(nest.stores[0].offset[0], columns);
}

void schedule_scatter(Emitter& emitter) {
  using enum ScalarOp;
  KernelBuilder& builder = emitter.builder;
  const Shape& axes = emitter.nest.axes;
  const IntExpr& columns = axes.back();
  const Store& store = emitter.nest.stores[0];
  const Buffer& target = emitter.program.buffers[store.buffer];
  const IntExpr elements = target.elements;

  const int narrow = lanes_for(columns.extent(), emitter.narrow_lanes());
  const int64_t cycles = estimate(count_points(axes)) * emitter.cost() / narrow;
  const int64_t row_bytes = estimate(columns.extent()) * size_of(target.dtype);
  const int64_t parts = std::clamp<int64_t>(
      std::min(cycles / kLeastPartCycles, row_bytes / kLeastBytesPerPart), 1, emitter.target.cores);

  builder.items(parts, [&](const IntExpr& part) {
    const IntExpr length = ceil_div(elements, parts);
    const Register first = builder.index(part * length);
    const Register end = builder.index((part + 1) * length);
    emitter.loops({}, {axes.begin(), axes.end() - 1}, 1, 1, [&](Scope& row) {
      const auto write_row = [&] {
        emitter.hoist(row, emitter.stored_values(), {columns});
        emitter.loops(row, {columns}, narrow, emitter.wide_lanes(),
                      [&](Scope& step) { emitter.store_results(step); });
      };
      if (parts == 1) return write_row();
      // An offset is negative where a stride is.
      const Register start = builder.apply(kAbs, {emitter.value(row, store.offset[0])});
      const Register is_own = builder.apply(
          kAnd, {builder.apply(kLessEqual, {first, start}), builder.apply(kLess, {start, end})});
      builder.when(builder.let(builder.cast(is_own, DType::kInt64), 2), write_row);
    });
  });
  emitter.finish_kernel("scatter", cycles);
}

}  // namespace fuseline::backend
