// The direct methods. Jacobi's is in `small_spectra.cpp`.

#include "ops/small_matrices.h"

#include "ops/compose.h"

namespace fuseline::ops::small {
namespace {

using enum ScalarOp;

Sym step_number(const Sym& x, const IntExpr& step) {
  return x.tracer().size(step).to(DType::kInt32);
}

Sym row_at(const Sym& x, const IntExpr& row) { return x.narrow(0, row, 1); }
Sym rows_from(const Sym& x, const IntExpr& row) { return x.narrow(0, row, x.size(0) - row); }
Sym column_at(const Sym& x, const IntExpr& column) { return x.narrow(1, column, 1); }

/// Euclid's norm of a column, without overflow or underflow on the way.
Sym column_norm(const Sym& x) {
  const Sym largest = reduce(kMaximum, abs(x), {0});
  const Sym unit = x / where(equal(largest, 0), 1, largest);
  return largest * sqrt(reduce(kAdd, unit * unit, {0}));
}

/// Multiplies `x` in place by `1 - scale * v * vᵀ`.
void reflect(const Sym& x, const Sym& v, const Sym& scale) {
  write(x, x - v * (scale * reduce(kAdd, v * x, {0})));
}

}  // namespace

Sym writable(const Sym& x) { return x.copy(x.dtype(), Layout::row_major(x.sizes())); }

Sym batch_last(const Sym& x) {
  const IntExpr count = product({x.sizes().begin(), x.sizes().end() - 2});
  return writable(x.reshape({count, x.size(-2), x.size(-1)}).permute({1, 2, 0}));
}

Sym batch_first(const Sym& x, const Shape& batch) {
  Shape sizes = batch;
  append(sizes, Shape{x.size(1), x.size(0)});
  return writable(x.permute({2, 1, 0})).view(Layout::row_major(sizes)).transpose(-2, -1);
}

Sym as_vectors(const Sym& x, const Shape& batch) {
  return batch_first(x, batch).drop({std::ssize(batch) + 1});
}

Sym row_numbers(const Sym& x) { return extended(x.tracer().iota(x.size(0)).to(DType::kInt32), 3); }
Sym column_numbers(const Sym& x) { return row_numbers(x.transpose(0, 1)).transpose(0, 1); }

Sym identity(const Sym& like, const IntExpr& rows, const IntExpr& columns) {
  const Sym ones = like.like(1).expand({rows, columns, like.size(2)});
  return where(equal(row_numbers(ones), column_numbers(ones)), ones, 0);
}

Sym diagonal_of(const Sym& x) {
  const Layout& layout = x.layout();
  return x.view({{min(x.size(0), x.size(1)), 1, x.size(2)},
                 {layout.strides[0] + layout.strides[1], 0, layout.strides[2]},
                 layout.offset});
}

Sym take_rows(const Sym& x, const Sym& sources) {
  return aten("gather", x, 0, sources.to(DType::kInt64).expand(x.sizes()));
}

Sym inverse_order(const Sym& order) {
  const Sym places = where(equal(order.transpose(0, 1), row_numbers(order)),
                           row_numbers(order).transpose(0, 1), 0);
  return reduce(kMaximum, places, {1});
}

Sym first_failure(const Sym& is_bad) {
  const Sym first = reduce(kMinimum, where(is_bad, row_numbers(is_bad) + 1, INT32_MAX), {0});
  return where(equal(first, INT32_MAX), 0, first);
}

Lu Lu::of(const Sym& a) {
  const IntExpr steps = min(a.size(0), a.size(1));
  const Lu lu{writable(a), writable(row_numbers(a).like(0).expand({steps, 1, a.size(2)}))};
  a.tracer().loop(steps, [&](const IntExpr& step) {
    const Sym left = rows_from(lu.factors, step);
    const Sym numbers = rows_from(row_numbers(a), step);
    const Sym size = where(isnan(column_at(left, step)), INFINITY, abs(column_at(left, step)));
    const Sym pivot = row_at(lu.pivots, step);
    write(pivot, reduce(kMinimum,
                        where(equal(size, reduce(kMaximum, size, {0})), numbers, INT32_MAX), {0}));

    const Sym top = reduce(kAdd, where(equal(numbers, pivot), left, 0), {0});
    const Sym lead = column_at(top, step);
    const Sym below = rows_from(left, 1);
    const Sym displaced = writable(row_at(left, 0));
    const Sym is_pivot = equal(rows_from(numbers, 1), pivot);
    const Sym swapped = where(is_pivot, displaced, below);
    const Sym factors = where(is_pivot, column_at(displaced, step), column_at(below, step)) /
                        where(equal(lead, 0), 1, lead);
    const Sym columns = column_numbers(a);
    const Sym k = step_number(a, step);
    write(below, where(columns < k, swapped,
                       where(equal(columns, k), factors, fma(-factors, top, swapped))));
    write(row_at(left, 0), top);
  });
  return lu;
}

Sym Lu::order() const {
  const Sym rows = row_numbers(factors);
  // Each row of the factors is followed back through the swaps.
  Sym order = writable(rows.expand({factors.size(0), 1, factors.size(2)}));
  const IntExpr steps = pivots.size(0);
  factors.tracer().loop(steps, [&](const IntExpr& step) {
    const Sym k = step_number(factors, steps - 1 - step);
    const Sym pivot = row_at(pivots, steps - 1 - step);
    write(order, where(equal(order, k), pivot, where(equal(order, pivot), k, order)));
  });
  return order;
}

Sym Lu::solve(const Sym& b, bool is_transposed) const {
  if (!is_transposed) {
    const Sym half = solve_triangular(factors, take_rows(b, order()), Triangle::kLower, true);
    return solve_triangular(factors, half, Triangle::kUpper);
  }
  const Sym turned = factors.transpose(0, 1);
  const Sym half = solve_triangular(turned, b, Triangle::kLower);
  return take_rows(solve_triangular(turned, half, Triangle::kUpper, true), inverse_order(order()));
}

Sym solve_triangular(const Sym& a, const Sym& b, Triangle triangle, bool is_unit) {
  Sym x = writable(b);
  a.tracer().loop(b.size(0), [&](const IntExpr& step) {
    const IntExpr row = triangle == Triangle::kLower ? step : b.size(0) - 1 - step;
    const auto known = [&](const Sym& all) {
      return all.narrow(0, triangle == Triangle::kLower ? 0 : row + 1, step);
    };
    const Sym coefficients = row_at(a, row).transpose(0, 1);
    const Sym rest = row_at(x, row) - reduce(kAdd, known(coefficients) * known(x), {0});
    write(row_at(x, row), is_unit ? rest : rest / row_at(coefficients, row));
  });
  return x;
}

Sym cholesky(const Sym& a) {
  const Sym rows = row_numbers(a);
  Sym x = writable(where(column_numbers(a) <= rows, a, 0));
  a.tracer().loop(a.size(0), [&](const IntExpr& step) {
    const Sym k = step_number(a, step);
    const Sym done = where(column_numbers(a) < k, x * row_at(x, step), 0);
    const Sym column = writable(column_at(x, step) - reduce(kAdd, done, {1}));
    const Sym lead = row_at(column, step);
    const Sym root = where(lead > 0, sqrt(lead), lead);
    write(column_at(x, step), where(rows < k, 0, where(equal(rows, k), root, column / root)));
  });
  return x;
}

Qr Qr::of(const Sym& a, const IntExpr& columns) {
  const IntExpr steps = min(a.size(0), a.size(1));
  const Sym rows = row_numbers(a);
  const Sym r = writable(a);
  const Sym vectors = writable(a.like(0).expand({steps, a.size(0), a.size(2)}));
  const Sym scales = writable(a.like(0).expand({steps, 1, a.size(2)}));
  const auto vector = [&](const IntExpr& step) { return row_at(vectors, step).transpose(0, 1); };
  a.tracer().loop(steps, [&](const IntExpr& step) {
    const Sym k = step_number(a, step);
    const Sym tail = where(rows > k, column_at(r, step), 0);
    const Sym lead = row_at(column_at(r, step), step);
    const Sym norm = column_norm(tail);
    const Sym image = -copysign(hypot(lead, norm), lead);
    const Sym is_done = equal(norm, 0);
    write(row_at(scales, step), where(is_done, 0, (image - lead) / image));
    write(vector(step), where(equal(rows, k), 1, where(is_done, 0, tail / (lead - image))));
    reflect(r, vector(step), where(column_numbers(a) < k, 0, row_at(scales, step)));
  });

  const Sym q = writable(identity(a, a.size(0), columns));
  a.tracer().loop(steps, [&](const IntExpr& step) {
    reflect(q, vector(steps - 1 - step), row_at(scales, steps - 1 - step));
  });
  return {q, where(rows <= column_numbers(a), r, 0)};
}

}  // namespace fuseline::ops::small
