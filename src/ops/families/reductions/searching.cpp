// Finding where values lie among others.

#include <cmath>

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

using enum ScalarOp;

/// Up to this many candidates, comparing with each costs less than a search's dependent loads.
constexpr int64_t kFewCandidates = 64;

/// A binary search for each of `values` in its row of `sorted`, whose other sizes it has. It takes
/// the steps that eager takes, so that a row which is not sorted gives the same.
Sym search(const Sym& sorted, const Sym& values, bool right) {
  const IntExpr length = sorted.size(-1);
  const Sym count = sorted.tracer().size(length);
  Sym low = count.like(0).expand(values.sizes());
  Sym high = count;
  for (int64_t searched = 0; decide_less(searched, length); searched = 2 * searched + 1) {
    const Sym middle = binary(kShiftRight, low + high, 1);
    const Sym found = elements(sorted, -1, smaller(middle, count - 1)).read().widened();
    const Sym stops = (right ? found > values : found >= values) | equal(low, high);
    low = where(stops, low, middle + 1);
    high = where(stops, middle, high);
  }
  return low;
}

Sym searchsorted(Sym sorted, const Arg& given, bool is_narrow, bool right,
                 const std::optional<std::string>& side, const std::optional<Sym>& sorter) {
  require(!side || *side == "right" || (*side == "left" && !right),
          "the side must be 'left' or 'right', and agree with right");
  require(sorted.rank() > 0, "the boundaries need a dimension");
  Tracer& tracer = sorted.tracer();
  const DType dtype = result_type({sorted, given}, tracer.default_float);
  require(dtype != DType::kBool, "it is not defined for bool");
  const Sym values = given.as_tensor(tracer).to(dtype).widened();
  const auto leading = [](const Sym& x) { return Shape(x.sizes().begin(), x.sizes().end() - 1); };
  require(sorted.rank() == 1 ||
              (values.rank() == sorted.rank() && decide_equal(leading(values), leading(sorted))),
          "the boundaries must be a vector, or have the sizes of the values but for the last");
  if (sorter) {
    require(decide_equal(sorter->sizes(), sorted.sizes()),
            "the sorter must have the sizes of the boundaries");
    sorted = elements(sorted, -1, as_long_index(*sorter)).read();
  }
  const Sym places = search(sorted.to(dtype), sorted.rank() == 1 ? flattened(values) : values,
                            right || side == "right");
  return places.copy(is_narrow ? DType::kInt32 : DType::kInt64, Layout::row_major(places.sizes()))
      .view(Layout::row_major(values.sizes()));
}

Sym isin(Tracer& tracer, const Arg& given, const Arg& tested, bool /*unique*/, bool invert) {
  for (const Arg* operand : {&given, &tested}) {
    require(operand->as_tensor(tracer).dtype() != DType::kBool, "it is not defined for bool");
  }
  const Sym all = flattened(tested.as_tensor(tracer));
  const DType dtype =
      result_type({given, tested.is<Sym>() ? Arg(all) : tested}, tracer.default_float);
  const Sym x = given.as_tensor(tracer).to(dtype).widened();
  const Sym candidates = all.to(dtype).widened();

  const auto is_found = [&] {
    if (estimate(candidates.size(0)) <= kFewCandidates)
      return reduce(kMaximum, equal(x.unsqueeze(-1), candidates), {x.rank()}).drop({x.rank()});
    // A NaN equals nothing and would lead the search astray, so the search sees an infinity.
    const Sym sorted = aten("msort", candidates);
    const Sym bounds = is_floating(dtype) ? where(isnan(sorted), INFINITY, sorted) : sorted;
    const Sym places = search(bounds, flattened(x), false).reshape(x.sizes());
    return equal(x, pick(sorted, 0, smaller(places, tracer.size(sorted.size(0) - 1))));
  };
  return (invert ? !is_found() : is_found()).copy(DType::kBool, Layout::row_major(x.sizes()));
}

Sym histc(const Sym& given, int64_t bins, double first, double last) {
  require(is_floating(given.dtype()), "it needs a floating-point dtype");
  require(bins > 0, "the number of bins must be positive");
  require(std::isfinite(first) && std::isfinite(last) && first <= last,
          "the range must be finite, and not end before it starts");
  for (const double end : {first, last}) fitting(given.tracer().literal(end), given.dtype());
  const Sym x = flattened(given).widened();
  Sym low = x.like(first);
  Sym high = x.like(last);
  if (first == last && !x.layout().is_empty()) {
    low = reduce(kMinimum, x, {0});
    high = reduce(kMaximum, x, {0});
    low = checked(low, !(larger(-low, high) < INFINITY), "the range of the tensor is not finite");
  }
  const Sym margin = equal(low, high).to(x.dtype());
  low = (low - margin).to(given.dtype()).widened();
  high = (high + margin).to(given.dtype()).widened();

  const Sym is_inside = (x >= low) & (x <= high);
  // Eager rounds each step to the tensor's dtype, which moves the edges.
  const auto step = [&](const Sym& value) { return value.to(given.dtype()).widened(); };
  const Sym place = step(step(step(x - low) * step(x.like(bins))) / step(high - low));
  const Sym bin = clamp(where(is_inside, place, 0).to(DType::kInt64), 0, Scalar(bins - 1));
  const Sym counts = bin.like(0).copy(DType::kInt64, Layout::row_major({bins}));
  slices(counts, 0, bin).write(is_inside.to(DType::kInt64), kAdd);
  return counts.to(given.dtype());
}

}  // namespace

void add_searching(Table& table) {
  table.add(for_each_name("Tensor Scalar",
                          "aten::searchsorted.{0}(Tensor sorted_sequence, {0} self, *, "
                          "bool out_int32=False, bool right=False, str? side=None, "
                          "Tensor? sorter=None) -> Tensor"),
            searchsorted);
  table.add(for_each_name("Tensor Scalar",
                          "aten::bucketize.{0}({0} self, Tensor boundaries, *, "
                          "bool out_int32=False, bool right=False) -> Tensor"),
            [](const Arg& values, const Sym& boundaries, bool is_narrow, bool right) {
              require(boundaries.rank() == 1, "the boundaries must be a vector");
              return searchsorted(boundaries, values, is_narrow, right, {}, {});
            });
  table.add(fmt::format("aten::isin.Tensor_Tensor(Tensor elements, Tensor test_elements, {0} "
                        "aten::isin.Tensor_Scalar(Tensor elements, Scalar test_element, {0} "
                        "aten::isin.Scalar_Tensor(Scalar element, Tensor test_elements, {0}",
                        "*, bool assume_unique=False, bool invert=False) -> Tensor"),
            isin);
  table.add("aten::histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor", histc);
}

}  // namespace fuseline::ops
