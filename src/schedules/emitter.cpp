#include "schedules/emitter.h"

#include <numeric>

#include <bit>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// Rows count as few and long if they have this many times as many columns as there are rows.
constexpr int64_t kLongRowRatio = 16;

using Kind = Expr::Kind;

/// The cycles of a load or a store, beside those of an operation.
constexpr int kMemoryCost = 2;

constexpr int kRotationCost = 16;

/// Each task stages its own copy, which pays only if many rows read it.
constexpr int64_t kLeastSharingRows = 64;

/// The costs up to which a loop's step takes four registers' worth of elements, and two. A longer
/// body has enough independent work of its own, and would run out of registers.
constexpr int64_t kCostOfShortBody = 80;
constexpr int64_t kCostOfMediumBody = 250;

}  // namespace

Scope Scope::at(const Span& span, const IntExpr& offset) const {
  Scope inner = *this;
  inner.bindings.emplace_back(span.axis, span.start + offset);
  inner.cuts.emplace_back(span.axis, span.cut);
  return inner;
}

int lanes_for(const IntExpr& count, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count.range().high, 1, most))));
}

Emitter::Emitter(const Nest& nest, Sequence& program, KernelBuilder& builder,
                 const Settings& settings)
    : nest(nest),
      program(program),
      target(settings.target),
      exact(settings.exact),
      weight_bytes(settings.weight_bytes),
      varying_axes(nest.varying_axes()),
      builder(builder) {
  int widest = size_of(DType::kFloat32);
  cost_ = kMemoryCost * std::ssize(nest.stores);
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    const Expr& expr = nest.exprs[index];
    if (varying_axes[index].empty() && expr.kind != Kind::kReduce) continue;
    if (is_floating(expr.dtype)) widest = std::max(widest, size_of(expr.dtype));
    if (expr.kind == Kind::kLoad) cost_ += kMemoryCost;
    if (expr.kind == Kind::kRotate) cost_ += kRotationCost;
    if (expr.kind == Kind::kApply || expr.kind == Kind::kReduce) cost_ += info(expr.op).cost;
  }
  for (const Store& store : nest.stores) widest = std::max(widest, size_of(dtype_of(store.buffer)));
  narrow_lanes_ = target.vector_bytes / widest;
}

int Emitter::wide_lanes() const {
  const int most = target.vector_registers / 8;
  const int registers = cost_ <= kCostOfShortBody ? 4 : (cost_ <= kCostOfMediumBody ? 2 : 1);
  return narrow_lanes_ * std::min(most, registers);
}

void Emitter::finish_kernel(std::string name, int64_t cycles) {
  if (tile_rows) return kernels.push_back({{}, std::move(name), cycles});
  const int64_t each =
      std::max<int64_t>(cycles / std::max<int64_t>(estimate(builder.kernel.items), 1), 1);
  builder.kernel.grain = (kLeastTaskCycles + each - 1) / each;
  kernels.push_back({std::exchange(builder, {}), std::move(name), cycles});
}

bool Emitter::varies(int expr, const Shape& axes) const {
  return any_of(varying_axes[expr], [&](const IntExpr& axis) { return contains(axes, axis); });
}

std::vector<Span> Emitter::spans(const Scope& scope, const IntExpr& axis) const {
  if (tile_rows && tile_rows->axis == axis) return {*tile_rows};
  if (!nest.has_cuts(axis)) return {{axis, 0, 0, scope.resolve(axis.extent())}};
  const Shape cuts = nest.boundaries(axis);
  std::vector<Span> result;
  for (size_t next = 1; next < cuts.size(); ++next) {
    result.push_back({axis, cuts[next - 1], cuts[next - 1], cuts[next] - cuts[next - 1]});
  }
  return result;
}

/// The kernels of a loop meet the same memory again and again. If that has a few long rows, they
/// differ in which rows they need. So a thread keeps to its own columns, which stay in its cache.
bool Emitter::shares_by_columns(const std::vector<Tiling>& tilings) const {
  if (!is_in_loop || nest.gemm || tilings.size() < 2 || tilings.back().block == 1) return false;
  const auto rows = mapped(tilings, [](const Tiling& tiling) { return tiling.axis.extent(); });
  return estimate(product({rows.begin(), rows.end() - 1})) * kLongRowRatio <= estimate(rows.back());
}

void Emitter::parallel(const std::vector<Tiling>& tilings,
                       const std::function<void(Scope&, const std::vector<Span>&)>& body) {
  std::vector<std::vector<Span>> pieces(1);
  for (const Tiling& tiling : tilings) {
    std::vector<std::vector<Span>> longer;
    const std::vector<Span> choices = spans({}, tiling.axis);
    for (const std::vector<Span>& piece : pieces) {
      for (const Span& span : choices) longer.emplace_back(piece).push_back(span);
    }
    pieces = std::move(longer);
  }

  Dims order(tilings.size());
  std::iota(order.begin(), order.end(), 0);
  if (shares_by_columns(tilings)) std::rotate(order.begin(), order.end() - 1, order.end());

  for (std::vector<Span>& piece : pieces) {
    Shape counts;
    for (size_t axis = 0; axis < piece.size(); ++axis) {
      counts.push_back(ceil_div(piece[axis].length, tilings[axis].block));
    }
    const auto run_item = [&](const IntExpr& item) {
      const Shape blocks = Layout::dense(counts, order).coordinates(item);
      Scope scope;
      for (size_t axis = 0; axis < piece.size(); ++axis) {
        Span& span = piece[axis];
        const int64_t block = tilings[axis].block;
        const IntExpr position = builder.let(blocks[axis], counts[axis]) * block;
        span.start += position;
        span.length = block_length(span.length, block, position);
        if (block == 1) scope = scope.at(span, 0);
      }
      body(scope, piece);
    };
    tile_rows ? builder.loop(product(counts), run_item) : builder.items(product(counts), run_item);
  }
}

void Emitter::stage_shared_operands(const IntExpr& axis, const IntExpr& rows) {
  const IntExpr& length = axis.extent();
  if (!length.is_constant() || nest.has_cuts(axis) || estimate(rows) < kLeastSharingRows) return;
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    const Expr& expr = nest.exprs[index];
    if (expr.kind != Expr::Kind::kLoad || !expr.operands.empty() || staged_.contains(index) ||
        expr.index.variables() != Shape{axis} || expr.index.stride_along(axis) == IntExpr(1)) {
      continue;
    }
    staged_bytes_ += length.constant_term() * size_of(expr.dtype);
    if (staged_bytes_ > resident_bytes(target)) return;
    const int memory = builder.scratch(expr.dtype, length.constant_term());
    loops({}, {axis}, lanes_for(length, narrow_lanes_), narrow_lanes_, [&](Scope& step) {
      builder.store(memory, step.resolve(axis), value(step, index), step.lanes);
    });
    staged_[index] = {memory, axis};
  }
}

void Emitter::serial(const Scope& scope, const Span& span, const Body& body) {
  builder.loop(span.length, [&](const IntExpr& offset) {
    Scope inner = scope.at(span, offset);
    body(inner);
  });
}

void Emitter::vectorized(const Scope& scope, const Span& span, int narrow, int wide,
                         const Body& body) {
  const auto step = [&](const IntExpr& offset, int count, const IntExpr& active) {
    const Lanes lanes = Lanes::of(count, active);
    Scope inner = scope.at(span, offset + lanes.variable);
    inner.lanes = lanes;
    body(inner);
  };

  const IntExpr steps = floor_div(span.length, wide);
  builder.loop(steps, [&](const IntExpr& index) { step(index * wide, wide, wide); });

  const IntExpr rest = floor_mod(span.length, wide);
  if (rest == 0) return;
  if (rest.is_constant()) return step(steps * wide, std::max(narrow, lanes_for(rest, wide)), rest);
  builder.loop(ceil_div(rest, narrow), [&](const IntExpr& index) {
    step(steps * wide + index * narrow, narrow, min(narrow, rest - index * narrow));
  });
}

void Emitter::loops(const Scope& scope, const Shape& axes, int narrow, int wide, const Body& body) {
  if (axes.empty()) {
    Scope inner = scope;
    return body(inner);
  }
  for (const Span& span : spans(scope, axes[0])) {
    if (axes.size() == 1 && wide > 1) {
      vectorized(scope, span, narrow, wide, body);
    } else {
      serial(scope, span, [&](Scope& inner) {
        loops(inner, {axes.begin() + 1, axes.end()}, narrow, wide, body);
      });
    }
  }
}

Register Emitter::value(Scope& scope, int expr) {
  if (const auto found = scope.values.find(expr); found != scope.values.end()) return found->second;
  for (const std::map<int, Scope::Kept>* places : {&scope.kept, &staged_}) {
    const auto kept = places->find(expr);
    if (kept == places->end()) continue;
    return scope.values[expr] =
               builder.load(kept->second.memory, scope.resolve(kept->second.address), scope.lanes);
  }
  const Register result = compute(scope, nest.exprs[expr]);
  return scope.values[expr] = result;
}

Register Emitter::compute(Scope& scope, const Expr& expr) {
  const auto operands = [&] {
    return mapped(expr.operands, [&](int operand) { return value(scope, operand); });
  };
  switch (expr.kind) {
    case Kind::kLiteral: return builder.literal(expr.literal);
    case Kind::kIndex: return builder.index(scope.resolve(expr.index), scope.lanes);
    case Kind::kLoad: {
      const std::vector<Register> offset = operands();
      return builder.load(memory_of(expr.buffer), scope.resolve(expr.index), scope.lanes, offset);
    }
    case Kind::kChecked: return checked_position(scope, expr);
    case Kind::kChoice: {
      const IntExpr cut = substitute(expr.index, scope.cuts);
      const auto after =
          std::partition_point(expr.cuts.begin() + 1, expr.cuts.end(),
                               [&](const IntExpr& start) { return !decide_less(cut, start); });
      return value(scope, expr.operands[after - expr.cuts.begin() - 1]);
    }
    case Kind::kApply: {
      const std::vector<Register> values = operands();
      if (expr.op == ScalarOp::kCast) return builder.cast(values[0], expr.dtype);
      if (expr.op == ScalarOp::kBitCast) return builder.bit_cast(values[0], expr.dtype);
      if (can_fail(expr.op, expr.dtype)) {
        const Register is_zero =
            builder.apply(ScalarOp::kEqual, {values[1], builder.literal(Scalar(0).to(expr.dtype))});
        builder.check(is_zero, scope.lanes, values[1], 0, expr.origin);
      }
      return builder.apply(expr.op, values);
    }
    default: fail<InternalError>("a reduction or a GEMM is used before it is computed");
  }
}

Register Emitter::checked_position(Scope& scope, const Expr& expr) {
  using enum ScalarOp;
  const Register given = value(scope, expr.operands[0]);
  const Register zero = builder.literal(0);
  const Register size = builder.index(expr.index);
  Register position = given;
  if (expr.wraps) {
    position = builder.apply(
        kWhere, {builder.apply(kLess, {given, zero}), builder.apply(kAdd, {given, size}), given});
  }
  const Register is_outside = builder.apply(
      kOr, {builder.apply(kLess, {position, zero}), builder.apply(kLessEqual, {size, position})});
  builder.check(is_outside, scope.lanes, given, expr.index, expr.origin);
  return position;
}

void Emitter::hoist(Scope& scope, const std::vector<int>& roots, const Shape& axes) {
  std::vector<bool> seen(nest.exprs.size());
  for (std::vector<int> pending = roots; !pending.empty();) {
    const int expr = pending.back();
    pending.pop_back();
    if (seen[expr]) continue;
    seen[expr] = true;
    if (!varies(expr, axes)) {
      value(scope, expr);
    } else if (nest.exprs[expr].kind != Kind::kChoice && !scope.kept.contains(expr)) {
      append(pending, nest.exprs[expr].operands);
    }
  }
}

std::vector<int> Emitter::stored_values() const {
  std::vector<int> values;
  for (const Store& store : nest.stores) {
    values.push_back(store.value);
    append(values, store.offset);
  }
  return values;
}

void Emitter::store_results(Scope& scope, const std::vector<Store>& stores) {
  // A store may replace what another's value is computed from.
  for (const Store& store : stores) {
    value(scope, store.value);
    for (const int expr : store.offset) value(scope, expr);
  }
  for (const Store& store : stores) {
    builder.store(memory_of(store.buffer), scope.resolve(store.address), value(scope, store.value),
                  scope.lanes, mapped(store.offset, [&](int expr) { return value(scope, expr); }));
  }
}

void Emitter::keep(Scope& scope, Expr::Kind kind, const Strip& sums, const Span& rows,
                   const Span& columns) const {
  const IntExpr address =
      sums.start + (rows.axis - rows.start) * sums.stride + columns.axis - columns.start;
  for (int index = 0; index < std::ssize(nest.exprs); ++index) {
    if (nest.exprs[index].kind == kind) scope.kept[index] = {sums.memory, address};
  }
}

void Emitter::emit_epilogue(Scope scope, const Strip& sums, const Span& rows, const Span& columns,
                            int lanes) {
  keep(scope, Kind::kGemm, sums, rows, columns);
  const int wide = std::max(lanes, lanes_for(sums.stride, wide_lanes()));
  serial(scope, rows, [&](Scope& row) {
    hoist(row, stored_values(), {columns.axis});
    vectorized(row, columns, lanes, wide, [&](Scope& step) { store_results(step); });
  });
}

void Emitter::prefetch_epilogue(const Scope& scope, const Span& rows, const Span& columns) {
  if (estimate(count_points(nest.axes)) * size_of(DType::kFloat32) < resident_bytes(target)) return;
  serial(scope, rows, [&](Scope& row) {
    const auto fetch = [&](int buffer, const IntExpr& address, MemoryUse use) {
      if (!address.depends_on(rows.axis) || address.stride_along(columns.axis) != IntExpr(1))
        return;
      const int64_t step = target.caches.line_bytes / size_of(dtype_of(buffer));
      for (int64_t column = 0; column < columns.length.range().high; column += step)
        builder.prefetch(memory_of(buffer), row.at(columns, column).resolve(address), use);
    };
    for (const Store& store : nest.stores) fetch(store.buffer, store.address, MemoryUse::kWrite);
    for (const Expr& expr : nest.exprs) {
      if (expr.kind == Kind::kLoad && expr.operands.empty())
        fetch(expr.buffer, expr.index, MemoryUse::kRead);
    }
  });
}

int Emitter::zeros(DType dtype, int64_t count) {
  return constant(Tensor::from(dtype, {count}, std::vector<Scalar>(count)));
}

int Emitter::add_temporary(DType dtype, const IntExpr& elements) {
  return program.add_buffer(Buffer::temporary(dtype, elements));
}

int Emitter::add_panels(const Packing& packing) {
  return program.add_buffer({.kind = Buffer::Kind::kPanels,
                             .dtype = packing.weights.dtype(),
                             .elements = panel_layout(packing).numel(),
                             .packing = packing});
}

}  // namespace fuseline::backend
