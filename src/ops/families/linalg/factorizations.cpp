// Solvers and factorisations of small matrices. The methods are in `ops/small_matrices.h`.

#include "ops/compose.h"
#include "ops/small_matrices.h"

namespace fuseline::ops {
namespace {

using small::batch_first;
using small::batch_last;
using small::Triangle;

/// Beyond these sizes LAPACK's blocks are faster, and the operators are left to PyTorch.
constexpr int64_t kLargestDirect = 32;
constexpr int64_t kLargestIterative = 16;

Shape batch_of(const Sym& x) { return {x.sizes().begin(), x.sizes().end() - 2}; }

/// The matrices of `x`, for all of `batch`.
Sym matrices_in(const Sym& x, Shape batch) {
  require<Unsupported>(!x.layout().is_surely_empty(),
                       "Fuseline lacks this operator for empty tensors");
  append(batch, Shape{x.size(-2), x.size(-1)});
  return batch_last(x.expand(batch));
}

/// Checks the matrices that are to be factorised, and fixes their sizes.
Sym small_operand(const Sym& x, bool must_be_square = true, int64_t largest = kLargestDirect) {
  require(x.rank() >= 2, "it needs matrices");
  require(is_floating(x.dtype()) && !is_half(x.dtype()), "it is not defined for {}",
          name_of(x.dtype()));
  require(!must_be_square || decide_equal(x.size(-2), x.size(-1)), "the matrices must be square");
  require<Unsupported>(!decide_less(largest, x.size(-2)) && !decide_less(largest, x.size(-1)),
                       "Fuseline lacks this operator for more than {} rows or columns", largest);
  return x.narrow(-2, 0, pin(x.size(-2))).narrow(-1, 0, pin(x.size(-1)));
}

Sym as_numbers(const Sym& x, const Shape& batch) {
  return small::as_vectors(x, batch).drop({std::ssize(batch)});
}

/// `result`, unless LAPACK's `info` for one of its matrices is not 0.
Sym unless_failed(const Sym& result, const Sym& info, const char* complaint) {
  result.tracer().check((reduce(ScalarOp::kMaximum, info, {0, 1, 2}) <= 0).reshape({}), complaint);
  return result;
}

constexpr const char* kSingular = "a matrix is singular";
constexpr const char* kIndefinite = "a matrix is not positive-definite";

Sym singularity_of(const small::Lu& lu) {
  return small::first_failure(equal(small::diagonal_of(lu.factors), 0));
}
Sym lapack_pivots(const small::Lu& lu, const Shape& batch) {
  return small::as_vectors(lu.pivots + 1, batch);
}

/// The equations `a @ x = b`, or unless `is_left`, `x @ a = b`. Those are solved as their
/// transposes.
struct Equations {
  Equations(const Sym& a, const Sym& b, bool is_left) : is_left(is_left), right_sides(b) {
    require(b.rank() >= 2 && b.dtype() == a.dtype(), "it needs matrices of one dtype");
    require(decide_equal(a.size(-1), b.size(is_left ? -2 : -1)), "{} does not suit {}", b.str(),
            a.str());
    batch = broadcast_sizes(batch_of(a), batch_of(b));
    right_sides = matrices_in(is_left ? b : b.transpose(-2, -1), batch).narrow(0, 0, a.size(-1));
  }

  Sym result(const Sym& x) const {
    return is_left ? batch_first(x, batch) : batch_first(x, batch).transpose(-2, -1);
  }

  bool is_left;
  Shape batch;
  Sym right_sides;
};

/// A result for each matrix of `from`, repeated for each of `to`.
Sym broadcast_batch(const Sym& x, const Shape& from, const Shape& to) {
  return from == to ? x : matrices_in(batch_first(x, from), to);
}

/// The solution, the factors, the pivots and `info`.
std::vector<Sym> solve_all(const Sym& given, const Sym& b, bool is_left, bool checks) {
  const Sym a = small_operand(given);
  const Shape own = batch_of(a);
  const bool has_vectors =
      b.rank() == 1 || (b.rank() == a.rank() - 1 &&
                        decide_equal(b.sizes(), {a.sizes().begin(), a.sizes().end() - 1}));
  require(is_left || !has_vectors, "vectors can only stand on the right of the matrices");
  const Equations equations(a, has_vectors ? b.unsqueeze(-1) : b, is_left);
  const small::Lu lu = small::Lu::of(matrices_in(a, own));
  const small::Lu repeated{broadcast_batch(lu.factors, own, equations.batch),
                           broadcast_batch(lu.pivots, own, equations.batch)};
  Sym x = equations.result(repeated.solve(equations.right_sides, !is_left));
  if (has_vectors) x = x.drop({x.rank() - 1});
  // Eager takes the last two dimensions of a batch of vectors for those of a matrix.
  if (has_vectors && x.rank() > 1) x = small::writable(x.transpose(-2, -1)).transpose(-2, -1);
  if (checks) x = unless_failed(x, singularity_of(lu), kSingular);
  return {x, batch_first(lu.factors, own), lapack_pivots(lu, own),
          as_numbers(singularity_of(lu), own)};
}

std::vector<Sym> invert(const Sym& given, bool checks) {
  const Sym a = small_operand(given);
  const small::Lu lu = small::Lu::of(matrices_in(a, batch_of(a)));
  const Sym swapped = equal(lu.order(), small::column_numbers(lu.factors)).to(a.dtype());
  const Sym half = small::solve_triangular(lu.factors, swapped, Triangle::kLower, true);
  const Sym x =
      batch_first(small::solve_triangular(lu.factors, half, Triangle::kUpper), batch_of(a));
  return {checks ? unless_failed(x, singularity_of(lu), kSingular) : x,
          as_numbers(singularity_of(lu), batch_of(a))};
}

std::vector<Sym> factor_lu(const Sym& given, bool pivots, bool checks) {
  require(pivots, "it needs pivoting on the CPU");
  const Sym a = small_operand(given, false);
  const small::Lu lu = small::Lu::of(matrices_in(a, batch_of(a)));
  const Sym factors = batch_first(lu.factors, batch_of(a));
  return {checks ? unless_failed(factors, singularity_of(lu), kSingular) : factors,
          lapack_pivots(lu, batch_of(a)), as_numbers(singularity_of(lu), batch_of(a))};
}

Sym solve_by_lu(const Sym& given, const Sym& pivots, const Sym& b, bool is_left, bool is_adjoint) {
  const Sym factors = small_operand(given);
  require(pivots.dtype() == DType::kInt32 &&
              decide_equal(pivots.sizes(), {factors.sizes().begin(), factors.sizes().end() - 1}),
          "it needs an int32 pivot for each row");
  const Equations equations(factors, b, is_left);
  const Sym rows = checked(pivots, (pivots < 1) | (pivots > Scalar(pin(factors.size(-1)))),
                           "a pivot is no row") -
                   1;
  const small::Lu lu{matrices_in(factors, equations.batch),
                     matrices_in(rows.unsqueeze(-1), equations.batch)};
  return equations.result(lu.solve(equations.right_sides, is_left == is_adjoint));
}

Sym solve_by_triangle(const Sym& given, const Sym& b, bool is_upper, bool is_left, bool is_unit) {
  const Sym a = small_operand(given);
  const Equations equations(a, b, is_left);
  const Sym x = small::solve_triangular(
      matrices_in(is_left ? a : a.transpose(-2, -1), equations.batch), equations.right_sides,
      is_upper == is_left ? Triangle::kUpper : Triangle::kLower, is_unit);
  // Unlike the other solvers, eager's gives column-major results on either side.
  return batch_first(is_left ? x : x.transpose(0, 1), equations.batch);
}

/// The determinant as a sign and the pivots' sizes, and the factors that its gradient needs.
struct Determinant {
  /// The gradient's formula expects the factors of the transpose if the matrices are row-major.
  explicit Determinant(const Sym& a)
      : batch(batch_of(small_operand(a))),
        lu(small::Lu::of(matrices_in(
            small_operand(a.layout().is_row_major() ? a.transpose(-2, -1) : a), batch))) {}

  /// The product of `factors`, negated for each swap of rows.
  Sym signed_product(const Sym& factors) const {
    const Sym is_swapped = differ(lu.pivots, small::row_numbers(lu.pivots));
    return as_numbers(reduce(ScalarOp::kMul, where(is_swapped, -factors, factors), {0}), batch);
  }

  Sym value() const { return signed_product(small::diagonal_of(lu.factors)); }
  Sym sign() const { return signed_product(aten("sign", small::diagonal_of(lu.factors))); }
  Sym logarithm() const {
    return as_numbers(reduce(ScalarOp::kAdd, log(abs(small::diagonal_of(lu.factors))), {0}), batch);
  }

  Shape batch;
  small::Lu lu;
};

std::vector<Sym> factor_cholesky(const Sym& given, bool is_upper, bool checks) {
  const Sym a = small_operand(given);
  const Sym lower = small::cholesky(matrices_in(is_upper ? a.transpose(-2, -1) : a, batch_of(a)));
  const Sym info = small::first_failure(!(small::diagonal_of(lower) > 0));
  const Sym factor = batch_first(is_upper ? lower.transpose(0, 1) : lower, batch_of(a));
  return {checks ? unless_failed(factor, info, kIndefinite) : factor,
          as_numbers(info, batch_of(a))};
}

Sym solve_by_cholesky(const Sym& b, const Sym& given, bool is_upper) {
  const Sym factor = small_operand(given);
  const Equations equations(factor, b, true);
  const Sym lower = matrices_in(is_upper ? factor.transpose(-2, -1) : factor, equations.batch);
  const Sym half = small::solve_triangular(lower, equations.right_sides, Triangle::kLower);
  return equations.result(small::solve_triangular(lower.transpose(0, 1), half, Triangle::kUpper));
}

/// What stands for a factor that is not wanted.
Sym no_factor(const Sym& like) { return like.like(0).copy(like.dtype(), Layout::row_major({0})); }

Arg factor_qr(const Sym& given, const std::string& mode) {
  require(mode == "reduced" || mode == "complete" || mode == "r", "there is no mode '{}'", mode);
  const Sym a = small_operand(given, false);
  const IntExpr inner = mode == "complete" ? a.size(-2) : min(a.size(-2), a.size(-1));
  const small::Qr qr = small::Qr::of(matrices_in(a, batch_of(a)), inner);
  return Arg::tuple({mode == "r" ? no_factor(a) : batch_first(qr.q, batch_of(a)),
                     batch_first(qr.r.narrow(0, 0, inner), batch_of(a))});
}

std::vector<Sym> factor_symmetric(const Sym& given, const std::string& triangle, bool has_vectors) {
  const bool is_upper = triangle == "U" || triangle == "u";
  require(is_upper || triangle == "L" || triangle == "l", "UPLO must be 'L' or 'U'");
  const Sym a = small_operand(given, true, kLargestIterative);
  const Sym lower = matrices_in(is_upper ? a.transpose(-2, -1) : a, batch_of(a));
  const small::Spectral found =
      small::eigenvectors(where(small::column_numbers(lower) <= small::row_numbers(lower), lower,
                                lower.transpose(0, 1)),
                          has_vectors);
  return {small::as_vectors(found.values, batch_of(a)),
          has_vectors ? batch_first(found.left, batch_of(a)) : no_factor(a)};
}

/// `U`, `S` and `Vh`.
std::vector<Sym> factor_singular(const Sym& given, bool is_full, bool has_vectors,
                                 const std::optional<std::string>& driver) {
  require(!driver, "it takes no driver on the CPU");
  const Sym a = small_operand(given, false, kLargestIterative);
  const Shape batch = batch_of(a);
  const bool is_wide = decide_less(a.size(-2), a.size(-1));
  const Sym tall = matrices_in(is_wide ? a.transpose(-2, -1) : a, batch);
  const small::Spectral found =
      small::singular_vectors(tall, has_vectors ? tall.size(is_full ? 0 : 1) : 0);
  const Sym values = unless_failed(small::as_vectors(found.values, batch), isnan(found.values),
                                   "a matrix is not finite");
  if (!has_vectors) return {no_factor(a), values, no_factor(a)};
  return {batch_first(is_wide ? found.right : found.left, batch), values,
          batch_first((is_wide ? found.left : found.right).transpose(0, 1), batch)};
}

void add_solvers(Table& table) {
  constexpr std::string_view kSolve =
      "(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)";
  table.add(
      "aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor",
      [](const Sym& a, const Sym& b, bool is_left) { return solve_all(a, b, is_left, true)[0]; });
  table.add(fmt::format("aten::linalg_solve_ex{} -> (Tensor result, Tensor info)", kSolve),
            [](const Sym& a, const Sym& b, bool is_left, bool checks) {
              const std::vector<Sym> all = solve_all(a, b, is_left, checks);
              return Arg::tuple({all.front(), all.back()});
            });
  table.add(
      fmt::format(
          "aten::_linalg_solve_ex{} -> (Tensor result, Tensor LU, Tensor pivots, Tensor info)",
          kSolve),
      solve_all);
  table.add("aten::linalg_inv(Tensor A) -> Tensor " + unary("inverse"),
            [](const Sym& a) { return invert(a, true)[0]; });
  table.add(
      "aten::linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)",
      invert);
  table.add(
      "aten::linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool "
      "adjoint=False) -> Tensor",
      solve_by_lu);
  table.add(
      "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool "
      "unitriangular=False) -> Tensor",
      solve_by_triangle);
  table.add("aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor",
            solve_by_cholesky);
  table.add(
      "aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()",
      [](const Sym& info, const std::string& name) {
        info.tracer().check(
            !aten("any", info),
            fmt::format("{}: {}", name,
                        name.find("cholesky") == name.npos ? kSingular : kIndefinite));
        return Arg();
      },
      kHasEffect);
}

void add_determinants(Table& table) {
  table.add("aten::linalg_det(Tensor A) -> Tensor " + unary("det"),
            [](const Sym& a) { return Determinant(a).value(); });
  table.add("aten::_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)",
            [](const Sym& a) {
              const Determinant det(a);
              return Arg::tuple({det.value(), batch_first(det.lu.factors, det.batch),
                                 lapack_pivots(det.lu, det.batch)});
            });
  table.add(
      "aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet) "
      "aten::slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)",
      [](const Sym& a) {
        const Determinant det(a);
        return Arg::tuple({det.sign(), det.logarithm()});
      });
  table.add(
      "aten::_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor "
      "pivots)",
      [](const Sym& a) {
        const Determinant det(a);
        return Arg::tuple({det.sign(), det.logarithm(), batch_first(det.lu.factors, det.batch),
                           lapack_pivots(det.lu, det.batch)});
      });
  table.add(unary("logdet"), [](const Sym& a) {
    const Determinant det(a);
    return where(det.sign() < 0, NAN, det.logarithm());
  });
}

void add_decompositions(Table& table) {
  table.add(
      "aten::linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False) -> (Tensor "
      "LU, Tensor pivots, Tensor info)",
      factor_lu);
  table.add("aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor",
            [](const Sym& a, bool is_upper) { return factor_cholesky(a, is_upper, true)[0]; });
  table.add(
      "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> "
      "(Tensor L, Tensor info)",
      factor_cholesky);
  table.add("aten::linalg_qr(Tensor A, str mode=\"reduced\") -> (Tensor Q, Tensor R)", factor_qr);

  table.add(
      "aten::linalg_eigh(Tensor self, str UPLO=\"L\") -> (Tensor eigenvalues, Tensor eigenvectors)",
      [](const Sym& a, const std::string& triangle) {
        return factor_symmetric(a, triangle, true);
      });
  table.add("aten::linalg_eigvalsh(Tensor self, str UPLO=\"L\") -> Tensor",
            [](const Sym& a, const std::string& triangle) {
              return factor_symmetric(a, triangle, false)[0];
            });
  table.add(
      "aten::_linalg_eigh(Tensor A, str UPLO=\"L\", bool compute_v=True) -> (Tensor eigenvalues, "
      "Tensor eigenvectors)",
      factor_symmetric);

  using Driver = std::optional<std::string>;
  table.add(
      "aten::linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None) -> (Tensor U, "
      "Tensor S, Tensor Vh)",
      [](const Sym& a, bool is_full, const Driver& driver) {
        return factor_singular(a, is_full, true, driver);
      });
  table.add("aten::linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor",
            [](const Sym& a, const Driver& driver) {
              return factor_singular(a, false, false, driver)[1];
            });
  table.add(
      "aten::_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? "
      "driver=None) -> (Tensor U, Tensor S, Tensor Vh)",
      factor_singular);
}

}  // namespace

void add_factorizations(Table& table) {
  add_solvers(table);
  add_determinants(table);
  add_decompositions(table);
}

}  // namespace fuseline::ops
