// Nests without reductions or GEMMs.

#include "fuseline/support/ranges.h"
#include "schedules/emitter.h"
#include "schedules/transposition.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using Tilings = std::vector<Emitter::Tiling>;

/// A long inner axis is shared among threads in blocks of this many elements, unless there are
/// rows enough to share.
constexpr int64_t kBlock = 1024;
constexpr int64_t kPlentyOfRows = 512;

/// An inner axis up to this long (coordinates, colours) is unrolled, and the next one vectorised.
constexpr int64_t kShortAxis = 4;

/// The most operands that are turned around in scratch memory.
constexpr int64_t kMaxPanels = 4;

Tilings all_but(const Shape& axes, const Shape& excluded) {
  Tilings tilings;
  for (const IntExpr& axis : axes) {
    if (!contains(excluded, axis)) tilings.push_back({axis});
  }
  return tilings;
}

/// The loads that jump along `columns` and are contiguous along `rows`.
std::vector<int> transposed_loads(const Nest& nest, const IntExpr& rows, const IntExpr& columns) {
  std::vector<int> loads;
  if (estimate(rows.extent()) <= kShortAxis || estimate(columns.extent()) <= kShortAxis)
    return loads;
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    const Expr& expr = nest.exprs[index];
    if (expr.kind == Expr::Kind::kChoice) return {};
    if (expr.kind == Expr::Kind::kLoad && expr.operands.empty() && std::ssize(loads) < kMaxPanels &&
        expr.index.stride_along(rows) == IntExpr(1) &&
        std::abs(estimate(expr.index.stride_along(columns).value_or(0))) > kShortAxis) {
      loads.push_back(index);
    }
  }
  return loads;
}

/// for each tile of rows and panel of columns, in parallel:
///   turn the transposed operands' panels around in registers, into scratch memory
///   for each row: for each vector of columns: compute and store
void schedule_tiled(Emitter& emitter, const IntExpr& rows, const IntExpr& columns,
                    const std::vector<int>& loads) {
  KernelBuilder& builder = emitter.builder;
  const int tile = lanes_for(rows.extent(), emitter.narrow_lanes());

  // The panels of all operands stay in L1. A row of up to four panels is left whole.
  const Target& target = emitter.target;
  const int64_t panel_columns = target.caches.l1_bytes / kMaxPanels / target.vector_bytes;
  const int64_t width = columns.extent().range().high <= 4 * panel_columns
                            ? (columns.extent().range().high + tile - 1) / tile * tile
                            : panel_columns;
  Tilings tilings = all_but(emitter.nest.axes, {rows, columns});
  append(tilings, Tilings{{rows, tile}, {columns, width}});

  emitter.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
    const Span& down = spans.end()[-2];
    const Span& across = spans.back();
    for (const int load : loads) {
      const Expr& expr = emitter.nest.exprs[load];
      const int panel = builder.scratch(expr.dtype, tile * width);
      const IntExpr corner = scope.at(down, 0).at(across, 0).resolve(expr.index);
      copy_transposed(
          builder,
          {emitter.memory_of(expr.buffer), corner, expr.index.stride_along(columns).value()},
          {panel, 0, width}, across.length, down.length, tile);
      scope.kept[load] = {panel, (rows - down.start) * width + columns - across.start};
    }
    emitter.serial(scope, down, [&](Scope& row) {
      emitter.hoist(row, emitter.stored_values(), {columns});
      emitter.vectorized(row, across, emitter.narrow_lanes(), emitter.wide_lanes(),
                         [&](Scope& step) { emitter.store_results(step); });
    });
  });
}

/// Computes and stores a vector of `columns` for each value of the short axis `unrolled`.
void store_unrolled(Emitter& emitter, Scope& scope, const IntExpr& columns,
                    const IntExpr& unrolled) {
  emitter.hoist(scope, emitter.stored_values(), {unrolled});
  std::vector<Scope> elements;
  for (const Span& span : emitter.spans(scope, unrolled)) {
    for (int64_t offset = 0; offset < span.length.constant_term(); ++offset)
      elements.push_back(scope.at(span, offset));
  }

  const Store& store = emitter.nest.stores.front();
  if (emitter.nest.stores.size() == 1 && scope.lanes.is_full() &&
      store.address.stride_along(unrolled) == IntExpr(1) &&
      store.address.stride_along(columns) == unrolled.extent()) {
    std::vector<Register> parts;
    parts.reserve(elements.size());
    for (Scope& element : elements) parts.push_back(emitter.value(element, store.value));
    if (all_of(parts, [](const Register& part) { return part.lanes > 1; })) {
      const IntExpr start = elements[0].resolve(store.address).substitute(scope.lanes.variable, 0);
      return store_interleaved(emitter.builder, emitter.memory_of(store.buffer), start, parts,
                               scope.lanes);
    }
  }
  for (Scope& element : elements) emitter.store_results(element);
}

/// for each row, or block of a long row, in parallel:
///   for each vector of columns: for each value of the `unrolled` axis: compute and store
void schedule_rows(Emitter& emitter, const IntExpr& columns, const Shape& unrolled) {
  Shape inner = unrolled;
  inner.push_back(columns);
  Tilings tilings = all_but(emitter.nest.axes, inner);
  const IntExpr rows = floor_div(count_points(emitter.nest.axes), count_points(inner));
  const bool is_blocked =
      columns.extent().range().high > 2 * kBlock && rows.range().low < kPlentyOfRows;
  if (is_blocked) {
    tilings.push_back({columns, kBlock});
  } else {
    emitter.stage_shared_operands(columns, rows);
  }

  const auto step = [&](Scope& scope) {
    unrolled.empty() ? emitter.store_results(scope)
                     : store_unrolled(emitter, scope, columns, unrolled[0]);
  };
  const int narrow = lanes_for(columns.extent(), emitter.narrow_lanes());
  const int wide = unrolled.empty() ? emitter.wide_lanes() : narrow;
  emitter.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
    emitter.hoist(scope, emitter.stored_values(), inner);
    for (const Span& span :
         is_blocked ? std::vector{spans.back()} : emitter.spans(scope, columns)) {
      emitter.vectorized(scope, span, narrow, wide, step);
    }
  });
}

void choose_schedule(Emitter& emitter) {
  const Shape& axes = emitter.nest.axes;
  if (axes.empty()) {
    return emitter.parallel(
        {}, [&](Scope& scope, const std::vector<Span>&) { emitter.store_results(scope); });
  }
  const IntExpr& last = axes.back();
  if (axes.size() > 1 && last.extent().is_constant() && estimate(last.extent()) <= kShortAxis &&
      estimate(axes.end()[-2].extent()) >= emitter.narrow_lanes()) {
    return schedule_rows(emitter, axes.end()[-2], {last});
  }
  for (auto rows = axes.rbegin() + 1; rows != axes.rend(); ++rows) {
    const std::vector<int> loads = transposed_loads(emitter.nest, *rows, last);
    if (!loads.empty()) return schedule_tiled(emitter, *rows, last, loads);
  }
  schedule_rows(emitter, last, {});
}

}  // namespace

void schedule_elementwise(Emitter& emitter) {
  choose_schedule(emitter);
  emitter.finish_kernel("element-wise", estimate(count_points(emitter.nest.axes)) * emitter.cost() /
                                            emitter.narrow_lanes());
}

}  // namespace fuseline::backend
