// Nests that sort.
//
//   for each row, in parallel: call the runtime's sort

#include "runtime/interface.h"
#include "schedules/emitter.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

static_assert(static_cast<int>(SortMethod::kStable) == kFuselineStable &&
              static_cast<int>(SortMethod::kUnstable) == kFuselineUnstable &&
              static_cast<int>(SortMethod::kTop) == kFuselineTop &&
              static_cast<int>(SortMethod::kUnorderedTop) == kFuselineUnorderedTop &&
              static_cast<int>(SortMethod::kSelect) == kFuselineSelect);

/// Rows that need more scratch memory than this each have their own in the arena.
constexpr int64_t kMaxScratchBytes = 512 << 10;

// Roughly, for each key.
constexpr int64_t kHeapCycles = 2;
constexpr int64_t kSortCycles = 24;

}  // namespace

void schedule_sort(Emitter& emitter) {
  const Sorting& sorting = emitter.nest.sorting.value();
  const Shape& axes = emitter.nest.axes;
  KernelBuilder& builder = emitter.builder;
  const DType dtype = emitter.dtype_of(sorting.keys.buffer);

  using enum SortMethod;
  const bool uses_heap = (sorting.method == kTop || sorting.method == kUnorderedTop) &&
                         provably_at_most(sorting.count * kFuselineHeapRatio, sorting.length);
  const IntExpr room = uses_heap ? sorting.count * 2 : sorting.length * 4;
  Strip scratch{};
  if (room.is_constant() && room.constant_term() * size_of(DType::kInt64) <= kMaxScratchBytes) {
    scratch.memory = builder.scratch(DType::kInt64, room.constant_term());
  } else {
    scratch.memory =
        emitter.memory_of(emitter.add_temporary(DType::kInt64, count_points(axes) * room));
    for (const IntExpr& axis : axes) scratch.start = scratch.start * axis.extent() + axis * room;
  }

  emitter.parallel({axes.begin(), axes.end()}, [&](Scope& scope, const std::vector<Span>&) {
    const auto start = [&](int memory, const IntExpr& address) {
      return builder.anchor({memory, scope.resolve(address)}).pointer;
    };
    builder.sort({start(emitter.memory_of(sorting.keys.buffer), sorting.keys.address),
                  builder.index(size_of(dtype)), builder.index(sorting.keys.stride),
                  builder.index(sorting.length),
                  start(emitter.memory_of(sorting.positions.buffer), sorting.positions.address),
                  builder.index(sorting.positions.stride), builder.index(sorting.count),
                  start(scratch.memory, scratch.start),
                  builder.index(static_cast<int64_t>(sorting.method))});
  });
  emitter.finish_kernel("sort", estimate(count_points(axes) * sorting.length) *
                                    (uses_heap ? kHeapCycles : kSortCycles));
}

}  // namespace fuseline::backend
