// `matmul`, `linear`, and the forms for fixed ranks, with or without a bias.

#include "ops/families/checks.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

Shape leading(const Sym& x, int64_t dropped) {
  return {x.sizes().begin(), x.sizes().end() - dropped};
}

Shape followed_by(Shape sizes, const Shape& more) {
  append(sizes, more);
  return sizes;
}

template <int left_rank, int right_rank>
Sym matmul_of_ranks(const Sym& a, const Sym& b) {
  require(a.rank() == left_rank && b.rank() == right_rank,
          "it needs tensors of {} and {} dimensions", left_rank, right_rank);
  require(left_rank < 3 || decide_equal(a.size(0), b.size(0)), "the batch sizes differ");
  return matmul(a, b);
}

template <int left_rank, int right_rank>
Sym multiply_matrices(const Sym& a, const Sym& b) {
  return matmul_of_ranks<left_rank, right_rank>(a, b).to(a.dtype());
}

/// `beta * bias + alpha * product`, rounded once to the bias's dtype.
Sym add_bias(const Sym& product, const Sym& bias, const Sym& beta, const Sym& alpha) {
  const Sym addend = bias.widened().expand(product.sizes());
  // A factor of 0 hides a NaN.
  const auto term = [](const Sym& x, const Sym& factor) {
    return is_literal(factor, 1)
               ? x
               : where(equal(factor, 0), 0, x * fitting(factor, x.dtype()).to(x.dtype()));
  };
  const Sym sum = term(product, alpha) + term(addend, beta);
  return sum.to(bias.dtype()).contiguous();
}

template <int left_rank, int right_rank>
Sym multiply_add(const Sym& bias, const Sym& a, const Sym& b, const Sym& beta, const Sym& alpha) {
  require(bias.dtype() == a.dtype(), "the tensors must have one dtype");
  return add_bias(matmul_of_ranks<left_rank, right_rank>(a, b), bias, beta, alpha);
}

Sym linear(const Sym& x, const Sym& weight, const std::optional<Sym>& bias) {
  require(weight.rank() <= 2, "the weight must have one or two dimensions");
  const Sym product = matmul(x, weight.transpose(0, -1));
  if (!bias) return product.to(x.dtype());
  require(bias->dtype() == x.dtype(), "the tensors must have one dtype");
  return add_bias(product, *bias, product.like(1), product.like(1));
}

std::string with_bias(std::string_view name, std::string_view left, std::string_view right) {
  return fmt::format(
      "aten::{}(Tensor self, Tensor {}, Tensor {}, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
      name, left, right);
}

}  // namespace

Sym mixed_matmul(const Sym& a, const Sym& b) {
  require(a.rank() > 0 && b.rank() > 0, "both tensors need at least one dimension");
  require(a.dtype() != DType::kBool, "it is not defined for bool");
  if (b.rank() == 1) {
    const Sym column = mixed_matmul(a, b.unsqueeze(1));
    return column.drop({column.rank() - 1});
  }
  const IntExpr k = a.size(-1);
  require(decide_equal(k, b.size(-2)), "the inner sizes {} and {} differ", k.str(),
          b.size(-2).str());

  // With one matrix on the right, all rows on the left make one matrix. If that takes a copy, it
  // pays only for batches of few rows.
  constexpr int64_t kFewRows = 8;
  const Shape rows = leading(a, 1);
  const Shape flat{product(rows), k};
  if (b.rank() == 2 && a.rank() != 2 &&
      (a.layout().reshaped(flat) || estimate(rows.back()) < kFewRows)) {
    return mixed_matmul(a.reshape(flat), b).reshape(followed_by(rows, {b.size(-1)}));
  }
  if (a.rank() == 1) return mixed_matmul(a.unsqueeze(0), b).drop({b.rank() - 2});

  const Shape batch = broadcast_sizes(leading(a, 2), leading(b, 2));
  return a.tracer().emit({Primitive::Kind::kMatmul},
                         {a.widened().expand(followed_by(batch, {a.size(-2), k})),
                          b.expand(followed_by(batch, {b.size(-2), b.size(-1)}))},
                         computation_dtype(a.dtype()),
                         Layout::row_major(followed_by(batch, {a.size(-2), b.size(-1)})));
}

Sym matmul(const Sym& a, const Sym& b) {
  require(a.dtype() == b.dtype(), "the tensors must have one dtype, not {} and {}",
          name_of(a.dtype()), name_of(b.dtype()));
  return mixed_matmul(a, b);
}

void add_matmuls(Table& table) {
  table.add("aten::matmul(Tensor self, Tensor other) -> Tensor",
            [](const Sym& a, const Sym& b) { return matmul(a, b).to(a.dtype()); });
  table.add("aten::dot(Tensor self, Tensor tensor) -> Tensor", multiply_matrices<1, 1>);
  table.add("aten::mv(Tensor self, Tensor vec) -> Tensor", multiply_matrices<2, 1>);
  table.add("aten::mm(Tensor self, Tensor mat2) -> Tensor", multiply_matrices<2, 2>);
  table.add("aten::bmm(Tensor self, Tensor mat2) -> Tensor", multiply_matrices<3, 3>);
  table.add(with_bias("addmv", "mat", "vec"), multiply_add<2, 1>);
  table.add(with_bias("addmm", "mat1", "mat2"), multiply_add<2, 2>);
  table.add(with_bias("baddbmm", "batch1", "batch2"), multiply_add<3, 3>);
  table.add("aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", linear);
  table.add("aten::outer(Tensor self, Tensor vec2) -> Tensor", [](const Sym& a, const Sym& b) {
    require(a.rank() == 1 && b.rank() == 1, "it needs two vectors");
    const DType dtype = promote_types(a.dtype(), b.dtype());
    return (a.to(dtype).widened().unsqueeze(1) * b.to(dtype).widened()).to(dtype);
  });
}

}  // namespace fuseline::ops
