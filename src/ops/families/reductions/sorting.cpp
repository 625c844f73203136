// Sorting, and the statistics that go by rank. The primitive sorts integers upwards and gives their
// positions, so each operator turns its elements into such keys, and then gathers.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// Integers in the order of `x`, where NaN is greatest and both zeros are equal.
Sym keys_of(const Sym& x) {
  if (!is_floating(x.dtype())) return x.to(promote_types(x.dtype(), DType::kInt32));
  const Sym wide = x.widened();
  const DType dtype = wide.dtype() == DType::kFloat64 ? DType::kInt64 : DType::kInt32;
  const Sym size = bit_cast(abs(wide), dtype);
  return where(isnan(wide), Scalar::highest(dtype), where(wide < 0, -size, size));
}

/// Where the first `count` elements in order lie along `dim`, which `x` has.
Sym ranking(const Sym& x, int64_t dim, const IntExpr& count, bool descending, SortMethod method) {
  Sym keys = keys_of(x);
  if (descending) keys = keys ^ -1;
  Shape sizes = x.sizes();
  sizes[dim] = count;
  return x.tracer().emit({.kind = Primitive::Kind::kSort, .dims = {dim}, .method = method}, {keys},
                         DType::kInt64, Layout::row_major(sizes));
}

/// An operator's view of the rows that it ranks. A tensor without dimensions is a row of one.
class Rows {
 public:
  Rows(const Sym& x, int64_t dim)
      : values(with_a_dimension(x)), dim(x.wrap(dim)), length(x.size(dim)), rank_(x.rank()) {}

  Sym sorted(bool is_stable = true, bool descending = false) const {
    return ranking(values, dim, length, descending,
                   is_stable ? SortMethod::kStable : SortMethod::kUnstable);
  }

  Sym at(const Sym& source, const Sym& places) const {
    return elements(source, dim, places).read();
  }

  Sym over(ScalarOp op, const Sym& x) const { return reduce(op, x, {dim}); }
  Sym count(const Sym& mask) const { return over(kAdd, mask.to(DType::kInt64)); }

  /// The elements at `places`, and those. Unless `keep`, there is one in each row.
  Arg results(const Sym& places, bool keep) const {
    const auto shaped = [&](const Sym& x) { return keep && rank_ > 0 ? x : x.drop({dim}); };
    return Arg::tuple({shaped(at(values, places)),
                       shaped(places.copy(DType::kInt64, Layout::row_major(places.sizes())))});
  }

  void require_elements() const {
    require(!decide_equal(length, 0), "dimension {} has no elements", dim);
  }

  Sym values;
  int64_t dim;
  IntExpr length;

 private:
  int64_t rank_;
};

void require_not_bool(const Sym& x) {
  require(x.dtype() != DType::kBool, "it is not defined for bool");
}

Arg sort(const Sym& x, std::optional<bool> is_stable, int64_t dim, bool descending) {
  const Rows rows(x, dim);
  // Eager takes a radix sort, which is stable, for a long vector of integers.
  constexpr int64_t kShortestForRadix = 32768;
  const bool uses_radix = !is_stable.value_or(false) && x.rank() == 1 && is_integer(x.dtype()) &&
                          !descending && !decide_less(rows.length, kShortestForRadix);
  // It leaves the order of an expanded dimension alone.
  const bool is_expanded = rows.values.layout().strides[rows.dim] == 0;
  const Sym places =
      rows.sorted(is_stable.value_or(false) || uses_radix || is_expanded, descending);
  const Layout layout = preserved_layout(x.layout());
  const auto laid_out = [&](const Sym& result) {
    const Sym shaped = x.rank() > 0 ? result : result.drop({0});
    return shaped.layout() == layout ? shaped : shaped.copy(result.dtype(), layout);
  };
  return Arg::tuple({laid_out(rows.at(rows.values, places)), laid_out(places)});
}

Arg topk(const Sym& x, const IntExpr& count, int64_t dim, bool largest, bool sorted) {
  const Rows rows(x, dim);
  const std::string complaint = "k must be between 0 and the size " + rows.length.str();
  x.tracer().require_less(-1, count, complaint);
  x.tracer().require_less(count, rows.length + 1, complaint);
  require_not_bool(x);
  return rows.results(ranking(rows.values, rows.dim, x.rank() > 0 ? count : 1, largest,
                              sorted ? SortMethod::kTop : SortMethod::kUnorderedTop),
                      true);
}

Arg kthvalue(const Sym& x, const IntExpr& rank, int64_t dim, bool keep) {
  const Rows rows(x, dim);
  require(decide_less(0, rank) && !decide_less(rows.length, rank),
          "k must be between 1 and the size {}", rows.length.str());
  require_not_bool(x);
  const Sym least = ranking(rows.values, rows.dim, rank, false, SortMethod::kSelect);
  return rows.results(least.narrow(rows.dim, rank - 1, 1), keep);
}

/// The lower of two middle elements. Unless it `skips_nan`, the first NaN stands for its row.
template <bool skips_nan>
Arg median_along(const Sym& x, int64_t dim, bool keep) {
  const Rows rows(x, dim);
  rows.require_elements();
  require_not_bool(x);
  const Sym length = x.tracer().size(rows.length);
  const Sym numbers = length - rows.count(isnan(rows.values.widened()));
  const Sym middle = binary(kShiftRight, larger(numbers - 1, 0), 1);
  const Sym rank = skips_nan ? middle : where(numbers < length, numbers, middle);
  return rows.results(rows.at(rows.sorted(), rank), keep);
}

template <bool skips_nan>
Sym median(const Sym& x) {
  if (x.layout().is_empty()) return x.like(NAN).copy(x.dtype(), {});
  return median_along<skips_nan>(flattened(x), 0, false).items()[0].tensor();
}

/// The least of the most frequent elements, at the position that a sort leaves last among them.
Arg mode(const Sym& x, int64_t dim, bool keep) {
  const Rows rows(x, dim);
  rows.require_elements();
  const Sym order = rows.sorted(false);
  const Sym sorted = rows.at(rows.values, order).widened();
  const Sym rank = positions(sorted, rows.dim);
  const Sym starts_run = differ(sorted, rows.at(sorted, larger(rank - 1, 0)));
  const Sym run = rank - aten_results("cummax", where(starts_run, rank, 0), rows.dim)[0];
  return rows.results(rows.at(order, aten("argmax", run, rows.dim, true)), keep);
}

template <bool skips_nan>
Sym quantile(const Sym& x, const Arg& given, std::optional<int64_t> dim, bool keep,
             const std::string& interpolation) {
  require(!x.layout().is_empty(), "the tensor has no elements");
  require(is_floating(x.dtype()) && !is_half(x.dtype()), "it needs float32 or float64");
  const Sym shares = given.as_tensor(x.tracer());
  require(shares.rank() <= 1 && (!given.is<Sym>() || shares.dtype() == x.dtype()),
          "q must be a number or a vector, of the tensor's dtype");

  // The rows go last, and then give way to the quantiles.
  const Sym moved = dim ? aten("movedim", with_a_dimension(x), x.wrap(*dim), -1) : flattened(x);
  const Rows rows(moved, -1);
  const Sym sorted = rows.at(moved, rows.sorted());
  const Sym last = x.tracer().size(rows.length - 1);
  const Sym nans = rows.count(isnan(moved));
  const Sym q = checked(shares, !((shares >= 0) & (shares <= 1)), "q must be between 0 and 1");
  const Sym span = skips_nan ? larger(last - nans, 0) : last;
  Sym rank = q.to(x.dtype()) * span.to(x.dtype());
  if (!skips_nan) rank = where(nans > 0, last.to(x.dtype()), rank);

  const auto at = [&](ScalarOp rounding) {
    return rows.at(sorted, smaller(apply(rounding, {rank}).to(DType::kInt64), last));
  };
  const auto picked = [&] {
    if (interpolation == "lower") return at(kFloor);
    if (interpolation == "higher") return at(kCeil);
    if (interpolation == "nearest") return at(kRound);
    if (interpolation == "midpoint") return aten("lerp", at(kFloor), at(kCeil), 0.5);
    require(interpolation == "linear", "there is no interpolation '{}'", interpolation);
    return aten("lerp", at(kFloor), at(kCeil), rank - floor(rank));
  };
  Sym result = aten("movedim", picked().contiguous(), -1, 0);
  for (int64_t place = 0; keep && place < x.rank(); ++place) {
    if (!dim || place == x.wrap(*dim)) result = result.unsqueeze(place + 1);
  }
  return shares.rank() > 0 ? result : result.drop({0});
}

template <bool skips_nan>
void add_by_rank(Table& table, std::string_view prefix) {
  table.add(fmt::format("aten::{}median(Tensor self) -> Tensor", prefix), median<skips_nan>);
  table.add(fmt::format("aten::{}median.dim(Tensor self, int dim, bool keepdim=False) "
                        "-> (Tensor values, Tensor indices)",
                        prefix),
            median_along<skips_nan>);
  table.add(fmt::format("aten::{0}quantile(Tensor self, Tensor q, {1}) -> Tensor "
                        "aten::{0}quantile.scalar(Tensor self, float q, {1}) -> Tensor",
                        prefix, "int? dim=None, bool keepdim=False, *, str interpolation='linear'"),
            quantile<skips_nan>);
}

}  // namespace

void add_sorting(Table& table) {
  table.add(
      "aten::sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor "
      "indices)",
      [](const Sym& x, int64_t dim, bool down) { return sort(x, false, dim, down); });
  table.add(
      "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) "
      "-> (Tensor values, Tensor indices)",
      sort);
  table.add(
      "aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor",
      [](const Sym& x, int64_t dim, bool down) { return sort(x, false, dim, down).items()[1]; });
  table.add(
      "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> "
      "Tensor",
      [](const Sym& x, bool stable, int64_t dim, bool down) {
        return sort(x, stable, dim, down).items()[1];
      });
  table.add(unary("msort"), [](const Sym& x) { return sort(x, true, 0, false).items()[0]; });

  table.add(
      "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) "
      "-> (Tensor values, Tensor indices)",
      topk);
  table.add(
      "aten::kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) "
      "-> (Tensor values, Tensor indices)",
      kthvalue);
  table.add(
      "aten::mode(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)",
      mode);
  add_by_rank<false>(table, "");
  add_by_rank<true>(table, "nan");
}

}  // namespace fuseline::ops
