// Eigenvalues and singular values by Jacobi's method. See `small_matrices.h`.
//
// A round pairs each row with another, and rotates all pairs at once. In a sweep of rounds each row
// meets every other. A matrix that has converged gets rotations by no angle, so its result does not
// depend on the others in its batch.

#include "ops/families/indexing/selection.h"
#include "ops/small_matrices.h"

namespace fuseline::ops::small {
namespace {

using enum ScalarOp;

/// Convergence is quadratic, and takes about 6.
constexpr int64_t kMostSweeps = 40;

double epsilon_of(const Sym& x) { return x.dtype() == DType::kFloat64 ? 0x1p-52 : 0x1p-23; }

/// The power of two at or below each matrix's largest element, or NaN if that is not finite.
Sym magnitude_of(const Sym& a) {
  const Sym largest = reduce(kMaximum, abs(a), {0, 1});
  const Sym bits = bit_cast(largest, a.dtype() == DType::kFloat64 ? DType::kInt64 : DType::kInt32);
  const auto exponent = static_cast<int64_t>(Scalar::highest(a.dtype()).bits());
  const Sym power = bit_cast(bits & Scalar(exponent), a.dtype());
  return where(largest < INFINITY, where(power > 0, power, where(largest > 0, largest, 1)), NAN);
}

/// The partner of each row in each round, as in a tournament: one stays, and the others go round.
/// If their number is odd, one is its own partner. The number of rounds is even.
Sym tournament(Tracer& tracer, int64_t rows) {
  const int64_t circle = rows - 1 + rows % 2;
  return tracer.table(DType::kInt64, {circle + 1, rows}, [&](const Tensor& partners) {
    for (int64_t place = 0; place < partners.numel(); ++place) {
      const auto [round, row] = std::div(place, rows);
      const int64_t opposite = (2 * round + circle - row) % circle;
      const int64_t partner = row == circle ? round % circle : opposite == row ? circle : opposite;
      partners.set(place, partner < rows ? partner : row);
    }
  });
}

/// For each row, the rotation that removes what it shares with its partner.
struct Rotations {
  /// The pair's matrix has `own` and `other` on its diagonal, and `shared` beside it.
  Rotations(const Sym& partners, const Sym& own, const Sym& shared, const Sym& is_significant)
      : partners(partners),
        is_active(is_significant & differ(extended(partners, 3), positions(own, 0))),
        sine(own),
        cosine(own) {
    const Sym gap = own - pick(own, 0, partners);
    const Sym is_first = positions(own, 0) < extended(partners, 3);
    const Sym side = where(equal(gap, 0), where(is_first, gap.like(1), -1), gap);
    const Sym slope = 2 * shared / (gap + copysign(sqrt(gap * gap + 4 * shared * shared), side));
    const Sym tangent = where(is_active, slope, 0);
    cosine = 1 / sqrt(1 + tangent * tangent);
    sine = tangent * cosine;
  }

  Sym of_rows(const Sym& x) const { return fma(sine, pick(x, 0, partners), cosine * x); }

  Sym partners;
  Sym is_active;
  Sym sine;
  Sym cosine;
};

/// Runs sweeps until one changes nothing. A `round` gets the tensors and the partners, replaces the
/// tensors, and returns which rows it has rotated.
using Round = std::function<Sym(std::vector<Sym>&, const Sym&)>;
std::vector<Sym> sweep(const std::vector<Sym>& first, const Round& round) {
  std::vector<Sym> state = mapped(first, writable);
  Tracer& tracer = first[0].tracer();
  const Sym schedule = tournament(tracer, pin(first[0].size(0)));
  const Sym goes_on = writable(tracer.literal(true));
  const Sym changed =
      writable(tracer.literal(false).expand({first[0].size(0), 1, first[0].size(2)}));

  // Two rounds take the tensors to other memory and back.
  const auto two_rounds = [&](const IntExpr& pair) {
    std::vector<Sym> next = state;
    const Sym early = round(next, schedule.narrow(0, 2 * pair, 1).drop({0}));
    const Sym late = round(next, schedule.narrow(0, 2 * pair + 1, 1).drop({0}));
    write(changed, changed | early | late);
    for (size_t index = 0; index < state.size(); ++index) write(state[index], next[index]);
  };
  tracer.loop(
      kMostSweeps,
      [&](const IntExpr&) {
        write(changed, tracer.literal(false));
        tracer.loop(floor_div(schedule.size(0), 2), two_rounds);
        write(goes_on, reduce(kMaximum, changed, {0, 1, 2}).reshape({}));
      },
      goes_on);
  return state;
}

/// The rows of the column `keys` from the least to the greatest.
Sym ascending_order(const Sym& keys) {
  const Sym others = keys.transpose(0, 1);
  const Sym is_before =
      (others < keys) | (!(keys < others) & (column_numbers(others) < row_numbers(keys)));
  return inverse_order(reduce(kAdd, is_before.to(DType::kInt32), {1}));
}

}  // namespace

Spectral eigenvectors(const Sym& a, bool has_vectors) {
  const Sym scale = magnitude_of(a);
  const Round round = [](std::vector<Sym>& state, const Sym& partners) {
    const Sym x = state[0];
    // Both rows of a pair must see the same element, though rounding makes the matrix lopsided.
    const Sym rows = x.tracer().iota(x.size(0));
    const Sym flat = x.reshape({x.size(0) * x.size(0), 1, x.size(2)});
    const Sym place =
        maximum(rows, partners) * x.tracer().size(x.size(0)) + minimum(rows, partners);
    const Sym shared = pick(flat, 0, place);
    const Rotations rotations(partners, diagonal_of(x), shared, abs(shared) > epsilon_of(x) / 4);
    const Sym opposite = advanced(x, {0, 1}, {partners.unsqueeze(1), partners}, false).read();
    const Sym mixed = fma(rotations.sine, opposite, rotations.cosine * pick(x, 1, partners));
    const Sym both = fma(rotations.sine.transpose(0, 1), mixed,
                         rotations.cosine.transpose(0, 1) * rotations.of_rows(x));
    const Sym is_removed = rotations.is_active & equal(extended(partners, 3), positions(x, 1));
    state = {where(is_removed, 0, both), rotations.of_rows(state[1])};
    return rotations.is_active;
  };
  const std::vector<Sym> last =
      sweep({a / scale, identity(a, a.size(0), has_vectors ? a.size(0) : 0)}, round);
  const Sym order = ascending_order(diagonal_of(last[0]));
  const Sym vectors = where(isnan(scale), scale, take_rows(last[1], order).transpose(0, 1));
  return {take_rows(diagonal_of(last[0]), order) * scale, vectors, vectors};
}

/// The columns are rotated until they are orthogonal. Their lengths are then the singular values.
Spectral singular_vectors(const Sym& a, const IntExpr& left_vectors) {
  const Sym scale = magnitude_of(a);
  const auto squares_of = [](const Sym& x) { return reduce(kAdd, x * x, {1}); };
  const Round round = [&](std::vector<Sym>& state, const Sym& partners) {
    const Sym x = state[0];
    const Sym own = squares_of(x);
    const Sym other = pick(own, 0, partners);
    const Sym shared = reduce(kAdd, x * pick(x, 0, partners), {1});
    const double epsilon = epsilon_of(x);
    const Sym is_oblique = shared * shared > own * other * (4 * epsilon * epsilon);
    const Rotations rotations(partners, own, shared,
                              is_oblique & (minimum(own, other) > epsilon * epsilon / 256));
    state = {rotations.of_rows(x), rotations.of_rows(state[1])};
    return rotations.is_active;
  };
  const std::vector<Sym> last = sweep(
      {(a / scale).transpose(0, 1), identity(a, a.size(1), left_vectors == 0 ? 0 : a.size(1))},
      round);
  const Sym lengths = sqrt(squares_of(last[0]));
  const Sym order = ascending_order(-lengths);
  const Sym values = take_rows(lengths, order) * scale;
  if (left_vectors == 0) return {values, values, values};

  // Dividing the columns by their lengths would leave no direction for those that are zero.
  const Qr basis = Qr::of(take_rows(last[0], order).transpose(0, 1), left_vectors);
  const Sym right = take_rows(last[1], order);
  return {values, basis.q, where(diagonal_of(basis.r) < 0, -right, right).transpose(0, 1)};
}

}  // namespace fuseline::ops::small
