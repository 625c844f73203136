// The norms that come down to those of vectors.

#include <cmath>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

using OptionalDims = std::optional<Dims>;
using OptionalDType = std::optional<DType>;

Sym vector_norm(const Sym& x, const Arg& order, const OptionalDims& dims, bool keep = false,
                OptionalDType dtype = {}) {
  return aten("linalg_vector_norm", x, order.is<None>() ? Arg(2.0) : order, dims, keep, dtype);
}

Sym matrix_norm(const Sym& x, const Arg& order, const Dims& given, bool keep, OptionalDType dtype) {
  require(x.rank() >= 2 && given.size() == 2, "it needs two dimensions");
  Dims dims = wrap_dims(x, given);
  const bool is_named = order.is<std::string>();
  if (is_named && order.text() == "fro") return vector_norm(x, 2.0, dims, keep, dtype);
  const double size = is_named ? 0 : std::abs(order.number().real());
  require<Unsupported>(is_named ? order.text() != "nuc" : size != 2,
                       "this norm needs the singular values");
  require(size == 1 || size == INFINITY, "there is no matrix norm of order {}", order.str());

  if (size != 1) std::swap(dims[0], dims[1]);
  const Sym sums = vector_norm(x, 1.0, Dims{dims[0]}, true, dtype);
  const bool is_largest = order.number().real() > 0;
  const bool is_zero = is_largest && decide_equal(x.size(dims[1]), 0);
  const Sym result =
      aten(is_zero ? "sum" : (is_largest ? "amax" : "amin"), sums, Dims{dims[1]}, true);
  return keep ? result : result.drop(dims);
}

Sym any_norm(const Sym& x, const Arg& order, const OptionalDims& dims, bool keep,
             OptionalDType dtype) {
  const int64_t count = dims ? std::ssize(*dims) : x.rank();
  require((!dims && order.is<None>()) || count == 1 || count == 2,
          "it needs one or two dimensions");
  if (order.is<None>() || (count == 1 && !order.is<std::string>()))
    return vector_norm(x, order, dims, keep, dtype);
  return matrix_norm(x, order, dims.value_or(Dims{0, 1}), keep, dtype);
}

Sym renorm(const Sym& x, double order, int64_t dim, double limit) {
  require(order > 0 && limit >= 0, "the order must be positive, and the limit not negative");
  require(x.rank() > 1, "it needs at least two dimensions");
  Dims others;
  for (int64_t other = 0; other < x.rank(); ++other) {
    if (other != x.wrap(dim)) others.push_back(other);
  }
  const Sym length = vector_norm(x.widened(), order, others, true);
  const Sym factor = where(length > limit, limit / (length + 1e-7), 1);
  return aten("mul", x, factor.to(x.dtype())).contiguous();
}

}  // namespace

void add_vector_norms(Table& table) {
  table.add("aten::norm.Scalar(Tensor self, Scalar p=2) -> Tensor",
            [](const Sym& x, const Arg& order) { return vector_norm(x, order, {}); });
  table.add("aten::norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor",
            [](const Sym& x, const Arg& order, DType dtype) {
              return vector_norm(x, order, {}, false, dtype);
            });
  table.add(
      "aten::norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor",
      [](const Sym& x, const Arg& order, const Dims& dims, bool keep) {
        return vector_norm(x, order, dims, keep);
      });
  table.add(
      "aten::norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, "
      "ScalarType dtype) -> Tensor",
      vector_norm);
  table.add("aten::frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
            [](const Sym& x, const Dims& dims, bool keep) {
              require(dims.size() <= 2, "it takes at most two dimensions");
              return vector_norm(x, 2.0, dims, keep);
            });

  constexpr std::string_view kRest = "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  table.add(fmt::format("aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, {0} "
                        "aten::linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, {0}",
                        kRest),
            any_norm);
  table.add(
      fmt::format(
          "aten::linalg_matrix_norm(Tensor self, Scalar ord, int[] dim=[-2, -1], {0} "
          "aten::linalg_matrix_norm.str_ord(Tensor self, str ord='fro', int[] dim=[-2, -1], {0}",
          kRest),
      matrix_norm);

  table.add("aten::dist(Tensor self, Tensor other, Scalar p=2) -> Tensor",
            [](const Sym& a, const Sym& b, const Arg& order) {
              return vector_norm(aten("sub", a, b), order, {});
            });
  table.add("aten::renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor", renorm);
  table.add_in_place("aten::renorm");
}

}  // namespace fuseline::ops
