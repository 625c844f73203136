// The products of linear algebra beyond those of two matrices.

#include <functional>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

void require_one_dtype(const Sym& a, const Sym& b) {
  require(a.dtype() == b.dtype(), "the tensors must have one dtype, not {} and {}",
          name_of(a.dtype()), name_of(b.dtype()));
}

Sym tensordot(Sym a, Sym b, const Dims& given_left, const Dims& given_right) {
  require(given_left.size() == given_right.size(), "it needs as many dimensions of each tensor");
  require(given_left.empty() || (a.rank() > 0 && b.rank() > 0), "a tensor has no dimensions");
  require_one_dtype(a, b);
  const Dims left = wrap_dims(a, given_left);
  const Dims right = wrap_dims(b, given_right);
  const auto summed = [](const Sym& x, int64_t dim) {
    return aten("sum", x, Dims{dim}, true, x.dtype());
  };
  IntExpr k = 1;
  for (size_t pair = 0; pair < left.size(); ++pair) {
    if (!decide_equal(a.size(left[pair]), b.size(right[pair]))) {
      broadcast_sizes({a.size(left[pair])}, {b.size(right[pair])});
      a = summed(a, left[pair]);
      b = summed(b, right[pair]);
    }
    k *= a.size(left[pair]);
  }

  Shape sizes;
  const auto as_rows = [&](const Sym& x, const Dims& inner) {
    Dims order;
    for (int64_t dim = 0; dim < x.rank(); ++dim) {
      if (!contains(inner, dim)) order.push_back(dim);
    }
    const Shape outer = x.permute(order).sizes();
    append(sizes, outer);
    append(order, inner);
    return x.permute(order).reshape({product(outer), k});
  };
  const Sym rows = as_rows(a, left);
  return matmul(rows, as_rows(b, right).transpose(0, 1)).to(a.dtype()).reshape(sizes);
}

Sym inner(const Sym& a, const Sym& b) {
  if (a.rank() == 0 || b.rank() == 0) return aten("mul", a, b);
  require(decide_equal(a.size(-1), b.size(-1)), "the last sizes differ");
  return tensordot(a, b, {-1}, {-1});
}

Sym kron(Sym a, Sym b) {
  while (a.rank() < b.rank()) a = a.unsqueeze(0);
  while (b.rank() < a.rank()) b = b.unsqueeze(0);
  Shape outer;
  Shape inner;
  Shape sizes;
  for (int64_t dim = 0; dim < a.rank(); ++dim) {
    outer.insert(outer.end(), {a.size(dim), 1});
    inner.insert(inner.end(), {1, b.size(dim)});
    sizes.push_back(a.size(dim) * b.size(dim));
  }
  // The strides that a reshape gives to the new dimensions decide the result's, as in eager.
  return aten("mul", a.reshape(outer), b.reshape(inner)).reshape(sizes);
}

Sym cross(const Sym& a, const Sym& b, int64_t dim) {
  require_one_dtype(a, b);
  require(a.rank() == b.rank() && decide_equal(a.size(dim), 3) && decide_equal(b.size(dim), 3),
          "the tensors must have equal ranks, and the size 3 in dimension {}", dim);
  const auto term = [&](int64_t first, int64_t second) {
    return aten("mul", a.narrow(dim, first % 3, 1), b.narrow(dim, second % 3, 1));
  };
  const auto part = [&](int64_t axis) {
    return aten("sub", term(axis + 1, axis + 2), term(axis + 2, axis + 1));
  };
  return cat({part(0), part(1), part(2)}, dim).contiguous();
}

Sym addr(const Sym& x, const Sym& a, const Sym& b, const Arg& beta, const Arg& alpha) {
  require(a.rank() == 1 && b.rank() == 1, "it needs two vectors");
  const Sym matrix = x.expand({a.size(0), b.size(0)});
  const DType dtype = result_type({matrix, a, b}, x.tracer().default_float);
  const auto factor = [&](const Arg& number) {
    require(number.is<bool>() ? dtype == DType::kBool : !number.is<Real>() || is_floating(dtype),
            "the factor {} does not suit {}", number.str(), name_of(dtype));
    return checked_cast(x.tracer(), number, dtype);
  };
  // A factor of 0 hides a NaN.
  const Sym kept =
      where(factor(beta).to(DType::kBool), aten("mul", matrix.to(dtype), factor(beta)), 0);
  const Sym column = aten("mul", a.to(dtype), factor(alpha)).unsqueeze(1);
  return aten("add", kept, aten("mul", column, b.to(dtype)));
}

Sym addbmm(const Sym& bias, const Sym& a, const Sym& b, const Arg& beta, const Arg& alpha) {
  require(a.rank() == 3 && b.rank() == 3 && decide_equal(a.size(0), b.size(0)) &&
              decide_equal(a.size(2), b.size(1)),
          "it needs two batches of matrices that can be multiplied");
  if (is_half(a.dtype()) && !decide_equal(a.size(0), 0)) {
    // Eager rounds the sum after each product.
    const std::vector<Sym> left = aten_results("unbind", a);
    const std::vector<Sym> right = aten_results("unbind", b);
    Sym sum = bias;
    for (size_t index = 0; index < left.size(); ++index)
      sum =
          aten("addmm", sum, left[index], right[index], index == 0 ? beta : Arg(int64_t{1}), alpha);
    return sum;
  }
  const IntExpr k = a.size(0) * a.size(2);
  return aten("addmm", bias, a.transpose(0, 1).reshape({a.size(1), k}), b.reshape({k, b.size(2)}),
              beta, alpha);
}

/// Multiplies in the order that takes the fewest operations.
Sym chain(const std::vector<Sym>& matrices) {
  constexpr size_t kMaxFactors = 512;
  const size_t count = matrices.size();
  require<Unsupported>(count <= kMaxFactors, "it takes at most {} matrices", kMaxFactors);
  require(count > 0 && all_of(matrices, [](const Sym& x) { return x.rank() == 2; }),
          "it needs matrices");
  const auto side = [&](size_t place) {
    return static_cast<double>(
        estimate(place < count ? matrices[place].size(0) : matrices.back().size(1)));
  };
  // For the matrices from one place up to another: the least cost, and the cut that has it.
  std::vector best(count, std::vector<std::pair<double, size_t>>(count + 1));
  for (size_t length = 2; length <= count; ++length) {
    for (size_t first = 0, last = length; last <= count; ++first, ++last) {
      for (size_t cut = first + 1; cut < last; ++cut) {
        const std::pair choice{
            best[first][cut].first + best[cut][last].first + side(first) * side(cut) * side(last),
            cut};
        if (cut == first + 1 || choice < best[first][last]) best[first][last] = choice;
      }
    }
  }
  const std::function<Sym(size_t, size_t)> multiply = [&](size_t first, size_t last) {
    if (last == first + 1) return matrices[first];
    const Sym left = multiply(first, best[first][last].second);
    return aten("mm", left, multiply(best[first][last].second, last));
  };
  return count == 1 ? aten("clone", matrices[0]) : multiply(0, count);
}

Sym multi_dot(std::vector<Sym> factors) {
  require(factors.size() >= 2, "it needs at least two tensors");
  Dims added;
  for (const int64_t end : {0, 1}) {
    Sym& factor = end == 0 ? factors.front() : factors.back();
    if (factor.rank() != 1) continue;
    factor = factor.unsqueeze(end);
    added.push_back(end);
  }
  return chain(factors).drop(added);
}

Sym matrix_power(const Sym& x, int64_t exponent) {
  require(x.rank() >= 2 && decide_equal(x.size(-1), x.size(-2)), "it needs square matrices");
  require<Unsupported>(exponent >= 0, "a negative power needs an inverse");
  const Layout layout = Layout::row_major(x.sizes());
  if (exponent == 0) return equal(positions(x, -1), positions(x, -2)).copy(x.dtype(), layout);
  if (exponent == 1) return x.copy(x.dtype(), layout);
  if (exponent == 3) return aten("matmul", aten("matmul", x, x), x);

  std::optional<Sym> result;
  for (Sym square = x;; square = aten("matmul", square, square)) {
    if (exponent % 2 == 1) result = result ? aten("matmul", *result, square) : square;
    if ((exponent /= 2) == 0) return result.value();
  }
}

void add_vector_products(Table& table) {
  table.add("aten::vdot(Tensor self, Tensor other) -> Tensor",
            [](const Sym& a, const Sym& b) { return aten("dot", a.conjugate(), b); });
  table.add("aten::inner(Tensor self, Tensor other) -> Tensor", inner);
  table.add("aten::linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor",
            [](const Sym& a, const Sym& b, int64_t dim) {
              require_one_dtype(a, b);
              require(is_inexact(a.dtype()), "it needs a floating-point dtype");
              if (a.rank() == 1 && b.rank() == 1) return aten("dot", a.conjugate(), b);
              return aten("sum", aten("mul", a.conjugate(), b), Dims{dim});
            });
  table.add("aten::linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor", cross);
  table.add("aten::cross(Tensor self, Tensor other, int? dim=None) -> Tensor",
            [](const Sym& a, const Sym& b, std::optional<int64_t> dim) {
              for (int64_t place = 0; !dim && place < a.rank(); ++place) {
                if (decide_equal(a.size(place), 3)) dim = place;
              }
              require(dim.has_value(), "no dimension has the size 3");
              return cross(a, b, *dim);
            });
  table.add(
      "aten::addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> "
      "Tensor",
      addr);
}

}  // namespace

void add_products(Table& table) {
  add_vector_products(table);
  table.add(
      "aten::tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor",
      tensordot);
  table.add("aten::kron(Tensor self, Tensor other) -> Tensor", kron);
  table.add(
      "aten::addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) "
      "-> Tensor",
      addbmm);
  table.add("aten::linalg_multi_dot(Tensor[] tensors) -> Tensor", multi_dot);
  table.add("aten::chain_matmul(Tensor[] matrices) -> Tensor", chain);
  table.add(
      for_each_name("matrix_power linalg_matrix_power", "aten::{0}(Tensor self, int n) -> Tensor"),
      matrix_power);
}

}  // namespace fuseline::ops
