// Distances and bilinear forms of pairs of vectors.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/layers/standardization.h"

namespace fuseline::ops {
namespace {

/// The norm along the last dimension, which is 0 if that is empty.
Sym length_of(const Sym& x, double order, bool keep = false) {
  const bool is_empty = decide_equal(x.size(-1), 0);
  return aten("linalg_vector_norm", x, is_empty && order > 0 ? 2.0 : order, Dims{-1}, keep);
}

Sym cosine_similarity(const Sym& first, const Sym& second, int64_t dim, double eps) {
  const DType dtype = result_type({first, second}, first.tracer().default_float);
  require(is_floating(dtype), "it needs a floating-point tensor");
  require(eps >= 0, "eps must not be negative");
  const Shape sizes = broadcast_sizes(first.sizes(), second.sizes());
  const auto direction = [&](const Sym& given) {
    const Eager x{given.to(is_floating(given.dtype()) ? given.dtype() : dtype).expand(sizes)};
    return x / x.then("linalg_vector_norm", 2, Dims{dim}, true).then("clamp_min", eps);
  };
  return (direction(first) * direction(second)).then("sum", Dims{dim});
}

/// The distances from each row of a matrix to the rows after it.
Sym distances_within(const Sym& x, double order) {
  require(x.rank() == 2 && order >= 0, "it needs a matrix, and an order that is not negative");
  Tracer& tracer = x.tracer();
  const int64_t rows = pin(x.size(0));

  // Counted from the end, the first rows have 1, 2, 3, ... pairs, so a root finds a pair's rows.
  const int64_t pairs = rows * (rows - 1) / 2;
  const Sym back = Scalar(pairs - 1) - tracer.iota(pairs);
  const Sym triangle = ((sqrt(8 * back.to(DType::kFloat64) + 1) - 1) / 2).to(DType::kInt64);
  const Sym before = binary(ScalarOp::kShiftRight, triangle * (triangle + 1), 1);
  require_kernel(!is_half(x.dtype()) || pairs == 0 || x.layout().is_empty(), x.dtype());
  const Sym first = pick(x, 0, Scalar(rows - 2) - triangle);
  const Sym second = pick(x, 0, Scalar(rows - 1) - (back - before));
  return length_of(widened_float(first) - second.widened(), order).to(x.dtype());
}

/// Two more columns bring the squares of the rows' lengths into the matmul.
Sym euclidean_by_matmul(const Sym& a, const Sym& b) {
  const auto extended = [](const Sym& x, bool is_left) {
    const int64_t last = x.rank() - 1;
    const Sym square = reduce(ScalarOp::kAdd, x * x, {last});
    const Sym one = x.like(1).expand(square.sizes());
    return concatenate(is_left ? std::vector{-2 * x, square, one} : std::vector{x, one, square},
                       last);
  };
  const Sym square =
      matmul(extended(widened_float(a), true), extended(b.widened(), false).transpose(-2, -1));
  return sqrt(larger(0, square)).to(a.dtype());
}

/// The distances from each row of `a` to each of `b`. Like eager, it takes a matmul for many rows.
Sym distances_between(const Sym& a, const Sym& b, double order, std::optional<int64_t> given_mode) {
  require(a.rank() >= 2 && b.rank() >= 2 && decide_equal(a.size(-1), b.size(-1)) &&
              a.dtype() == b.dtype(),
          "it needs matrices of one dtype and with equally many columns");
  require(order >= 0, "the order must not be negative");
  const int64_t mode = given_mode.value_or(0);
  require(mode >= 0 && mode <= 2, "the mode must be 0, 1 or 2");

  constexpr int64_t kFewRows = 25;
  if (order == 2 && mode != 2 &&
      (mode == 1 || decide_less(kFewRows, a.size(-2)) || decide_less(kFewRows, b.size(-2))))
    return euclidean_by_matmul(a, b);
  require_kernel(!is_half(a.dtype()) || a.layout().is_empty() || b.layout().is_empty(), a.dtype());
  return length_of(widened_float(a).unsqueeze(-2) - b.widened().unsqueeze(-3), order).to(a.dtype());
}

Sym bilinear(const Sym& a, const Sym& b, const Sym& weight, const std::optional<Sym>& bias) {
  require(a.rank() > 0 && a.rank() == b.rank() &&
              decide_equal(sizes_between(a, 0, a.rank() - 1), sizes_between(b, 0, b.rank() - 1)),
          "the inputs may differ only in their last size");
  require(decide_equal(weight.sizes(), {weight.size(0), a.size(-1), b.size(-1)}) &&
              (!bias || decide_equal(bias->size(0), weight.size(0))),
          "the weight or the bias does not suit the inputs");
  require(a.dtype() == b.dtype(), "the tensors must have one dtype");
  require(decide_less(0, a.size(-1)) && decide_less(0, b.size(-1)), "each input needs a feature");

  Shape sizes = sizes_between(a, 0, a.rank() - 1);
  append(sizes, sizes_between(weight, 0, 2));
  const Sym matrix = weight.reshape({weight.size(0) * a.size(-1), b.size(-1)}).transpose(0, 1);
  const Sym terms = matmul(b, matrix).reshape(sizes) * a.widened().unsqueeze(-2);
  const Eager result{summed(terms, {a.rank()}).to(a.dtype())};
  return bias ? result + *bias : result;
}

/// The sum over `dims` of the product of three tensors, each with some new dimensions.
Sym trilinear(const Sym& a, const Sym& b, const Sym& c, const Dims& new_in_a, const Dims& new_in_b,
              const Dims& new_in_c, const Dims& dims) {
  require(a.dtype() == b.dtype() && b.dtype() == c.dtype() && a.dtype() != DType::kBool,
          "the tensors must have one dtype, other than bool");
  const int64_t rank = a.rank() + std::ssize(new_in_a);
  const auto spread = [&](Sym x, const Dims& added) {
    const Dims places = mapped(added, [&](int64_t dim) { return wrap_dim(dim, rank); });
    for (int64_t dim = 0; dim < rank; ++dim) x = contains(places, dim) ? x.unsqueeze(dim) : x;
    require(x.rank() == rank, "the tensors must come to {} dimensions", rank);
    return x.widened();
  };
  const Sym terms = spread(a, new_in_a) * spread(b, new_in_b) * spread(c, new_in_c);
  return summed(terms, wrap_dims(terms, dims)).to(a.dtype());
}

}  // namespace

void add_distances(Table& table) {
  table.add(
      "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2., float eps=1e-06, "
      "bool keepdim=False) -> Tensor",
      [](const Sym& a, const Sym& b, double order, const Arg& eps, bool keep) {
        return length_of(Eager{a} - b + eps, order, keep);
      });
  table.add("aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
            cosine_similarity);
  table.add(for_each_name("pdist _pdist_forward", "aten::{0}(Tensor self, float p=2.) -> Tensor"),
            distances_within);
  table.add(
      "aten::cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor "
      "aten::_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
      distances_between);
  table.add("aten::_euclidean_dist(Tensor x1, Tensor x2) -> Tensor",
            [](const Sym& a, const Sym& b) { return distances_between(a, b, 2, 1); });

  table.add(
      "aten::bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor",
      bilinear);
  table.add(
      "aten::_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, "
      "int[] expand3, int[] sumdim, int unroll_dim=1) -> Tensor",
      trilinear);
}

}  // namespace fuseline::ops
