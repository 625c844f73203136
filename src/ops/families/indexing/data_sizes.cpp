// Operators whose results have a size that depends on the data. Each computes that size as a
// tensor, asks for it with `read_size`, and goes on as any other operator.

#include "ops/families/indexing/data_sizes.h"

#include "ops/compose.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

Sym zero_vector(const Sym& like, const IntExpr& count, DType dtype = DType::kInt64) {
  return like.tracer().literal(Scalar().to(dtype)).copy(dtype, Layout::row_major({count}));
}

Sym running_sum(const Sym& x) { return aten("cumsum", x, 0); }
Sym total(const Sym& x) { return reduce(ScalarOp::kAdd, x.to(DType::kInt64), {0}); }

/// The positions at which the one-dimensional `mask` holds: `count` of them, and then `fill`.
Sym true_positions(const Sym& mask, const IntExpr& count, int64_t fill = 0) {
  // All the others go to one spare element.
  const Sym spare = mask.tracer().size(count);
  const Sym places = where(mask, minimum(running_sum(mask) - 1, spare), spare);
  const Sym start = zero_vector(mask, count + 1) + Scalar(fill);
  return aten("index_copy_", start, 0, places, positions(mask, 0)).narrow(0, 0, count);
}

Sym true_positions(const Sym& mask) {
  return true_positions(mask, settled({mask.tracer().read_size(total(mask), mask.size(0))})[0]);
}

/// The coordinates of the elements of `x` at the row-major `places`.
std::vector<Sym> coordinates(const Sym& x, Sym places) {
  std::vector<Sym> result(x.rank(), places);
  for (int64_t dim = x.rank() - 1; dim > 0; --dim) {
    const Sym size = x.tracer().size(max(x.size(dim), 1));
    result[dim] = places % size;
    places = result[dim - 1] = places / size;
  }
  return result;
}

Sym as_mask(const Sym& x) { return flattened(x.to(DType::kBool)); }

Sym as_columns(const Sym& x, const Sym& places) {
  const Layout layout = Layout::dense({places.size(0), x.rank()}, {1, 0});
  if (x.rank() == 0) return places.like(0).copy(DType::kInt64, layout);
  const auto columns =
      mapped(coordinates(x, places), [](const Sym& column) { return column.unsqueeze(1); });
  return concatenate(columns, 1).copy(DType::kInt64, layout);
}

Sym nonzero(const Sym& x) { return as_columns(x, true_positions(as_mask(x))); }

Sym nonzero_static(const Sym& x, const IntExpr& count, int64_t fill) {
  require(!decide_less(count, 0), "the size must not be negative");
  const Sym places = true_positions(as_mask(x), count, -1);
  const Sym found = as_columns(x, places);
  return where(places.unsqueeze(1) < 0, Scalar(fill), found).contiguous();
}

Sym masked_select(const Sym& x, const Sym& mask) {
  require(mask.dtype() == DType::kBool, "the mask must be a bool tensor");
  const Shape sizes = broadcast_sizes(x.sizes(), mask.sizes());
  return pick(flattened(x.expand(sizes)), 0, true_positions(flattened(mask.expand(sizes))));
}

/// Each position of `counts`, as often as it says; `known` is their sum, if the caller has it.
Sym repeated_positions(const Sym& counts, const std::optional<IntExpr>& known) {
  require(
      counts.rank() == 1 && (counts.dtype() == DType::kInt64 || counts.dtype() == DType::kInt32),
      "the repeats must be int64 or int32, in one dimension");
  if (counts.layout().is_empty()) return zero_vector(counts, 0, counts.dtype());
  const Sym wide = counts.to(DType::kInt64);
  const Sym sum = where(reduce(ScalarOp::kMinimum, wide, {0}) < 0, -1, total(wide));
  const IntExpr size = known ? *known : counts.tracer().read_size(sum);
  require<ExecutionError>(!decide_less(size, 0), "repeats can not be negative");
  if (known)
    counts.tracer().check(equal(sum, counts.tracer().size(size)).reshape({}),
                          "output_size is not the sum of the repeats");

  // The position goes up by one wherever a run ends.
  const Sym steps = aten("index_add_", zero_vector(wide, size + 1), 0, running_sum(wide),
                         wide.like(1).expand(wide.sizes()));
  return running_sum(steps.narrow(0, 0, size)).to(counts.dtype());
}

Sym repeat_by_tensor(const Sym& x, const Sym& counts, std::optional<int64_t> given,
                     const std::optional<IntExpr>& known) {
  const Sym source = given ? x : flattened(x);
  const int64_t dim = source.wrap(given.value_or(0));
  require(counts.rank() <= 1 && source.rank() > 0, "the repeats must have at most one dimension");
  return pick(source, dim, repeated_positions(counts.expand({source.size(dim)}), known));
}

Sym bincount(const Sym& x, const std::optional<Sym>& weights, const IntExpr& least) {
  require(x.rank() == 1 && is_integer(x.dtype()), "it needs integers in one dimension");
  require(!decide_less(least, 0), "minlength must not be negative");
  require(!weights || decide_equal(weights->sizes(), x.sizes()),
          "it needs a weight for each element");
  if (x.layout().is_empty()) return zero_vector(x, least);
  const Sym bins = x.to(DType::kInt64);
  const IntExpr needed = x.tracer().read_size(where(reduce(ScalarOp::kMinimum, bins, {0}) < 0, -1,
                                                    reduce(ScalarOp::kMaximum, bins, {0}) + 1));
  require<ExecutionError>(!decide_less(needed, 0), "it needs integers that are not negative");
  Sym amounts = bins.like(1).expand(x.sizes());
  if (weights)
    amounts = weights->dtype() == DType::kFloat32 ? *weights : weights->to(DType::kFloat64);
  return aten("index_add_", zero_vector(x, max(needed, least), amounts.dtype()), 0, bins, amounts);
}

/// The runs of equal slices along the first dimension: where each starts, which one each slice is
/// in, and how long each is.
struct Runs {
  explicit Runs(const Sym& x) : starts(zero_vector(x, 0)), numbers(starts), lengths(starts) {
    const IntExpr count = x.size(0);
    if (decide_equal(count, 0)) return;
    const Sym rows =
        x.reshape({count, product({x.sizes().begin() + 1, x.sizes().end()})}).widened();
    const Sym changes = differ(rows.narrow(0, 1, count - 1), rows.narrow(0, 0, count - 1));
    const Sym any = aten("any", changes, 1);
    const Sym is_first = padded(any, 0, 1, 0, any.like(true));
    starts = true_positions(is_first);
    numbers = running_sum(is_first) - 1;
    lengths = padded(starts, 0, 0, 1, x.tracer().size(count)).narrow(0, 1, starts.size(0)) - starts;
  }

  Sym starts;
  Sym numbers;
  Sym lengths;
};

Arg unique_consecutive(const Sym& x, bool with_inverse, bool with_counts,
                       std::optional<int64_t> dim) {
  require(!dim || x.rank() > 0, "the tensor has no dimensions");
  if (dim == 0 && x.rank() == 1) dim.reset();
  const Sym slices = dim ? aten("movedim", x, *dim, 0) : flattened(x);
  require(!dim || std::ranges::count(slices.sizes(), 0) == int{slices.size(0) == 0},
          "only the dimension of the slices may be empty");
  const Runs runs(slices);
  const Sym picked = aten("contiguous", pick(slices, 0, runs.starts));
  const Sym values = dim ? aten("movedim", picked, 0, *dim) : picked;
  const Sym inverse = dim ? runs.numbers : runs.numbers.reshape(x.sizes());
  return Arg::tuple({values, dim || with_inverse ? inverse : zero_vector(x, 0),
                     dim || with_counts ? runs.lengths : zero_vector(x, 0)});
}

Arg unique(const Sym& x, bool /*is_sorted*/, bool with_inverse, bool with_counts) {
  const Arg sorted = call_aten(x.tracer(), "sort", {flattened(x), true, int64_t{0}, false});
  const Sym& values = sorted.items()[0].tensor();
  const Runs runs(values);
  const Sym inverse =
      aten("index_copy_", zero_vector(x, values.size(0)), 0, sorted.items()[1], runs.numbers);
  return Arg::tuple({pick(values, 0, runs.starts),
                     with_inverse ? inverse.reshape(x.sizes()) : zero_vector(x, 0),
                     with_counts ? runs.lengths : zero_vector(x, 0)});
}

}  // namespace

std::vector<Sym> nonzero_coordinates(const Sym& x) {
  return coordinates(x.rank() == 0 ? x.unsqueeze(0) : x, true_positions(as_mask(x)));
}

void add_data_sizes(Table& table) {
  table.add("aten::nonzero(Tensor self) -> Tensor aten::argwhere(Tensor self) -> Tensor", nonzero,
            kReadsData);
  table.add(
      "aten::nonzero_numpy(Tensor self) -> Tensor[] aten::where(Tensor condition) -> Tensor[]",
      [](const Sym& x) {
        return call_aten(x.tracer(), "unbind",
                         {nonzero(x.rank() == 0 ? x.unsqueeze(0) : x), int64_t{1}});
      },
      kReadsData);
  table.add("aten::nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor",
            nonzero_static);
  table.add("aten::masked_select(Tensor self, Tensor mask) -> Tensor", masked_select, kReadsData);
  table.add("aten::repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
            repeated_positions, kReadsData);
  table.add(
      "aten::repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, "
      "SymInt? output_size=None) -> Tensor",
      repeat_by_tensor, kReadsData);
  table.add("aten::bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
            bincount, kReadsData);
  table.add(
      "aten::unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, "
      "int? dim=None) -> (Tensor, Tensor, Tensor)",
      unique_consecutive, kReadsData);
  table.add(
      "aten::_unique2(Tensor self, bool sorted=True, bool return_inverse=False, "
      "bool return_counts=False) -> (Tensor, Tensor, Tensor)",
      unique, kReadsData);
}

}  // namespace fuseline::ops
