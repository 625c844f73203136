// Reading and writing elements by tensors of indices.

#include "ops/compose.h"
#include "ops/families/axes.h"
#include "ops/families/checks.h"
#include "ops/families/indexing/data_sizes.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

Selection by_list(const Sym& x, const Arg& list) {
  Dims dims;
  std::vector<Sym> indices;
  int64_t next = 0;
  for (const Arg& index : list.items()) {
    const bool is_mask = index.is<Sym>() && index.tensor().dtype() <= DType::kUInt8;
    const int64_t first = std::exchange(next, next + (is_mask ? index.tensor().rank() : 1));
    require(next <= x.rank(), "there are too many indices");
    if (index.is<None>()) continue;
    require<Unsupported>(next > first, "a mask without dimensions is not supported");
    for (int64_t dim = first; dim < next; ++dim) dims.push_back(dim);
    const Shape covered(x.sizes().begin() + first, x.sizes().begin() + next);
    require(!is_mask || decide_equal(index.tensor().sizes(), covered),
            "the mask {} does not match the sizes {}", index.str(), to_string(covered));
    append(indices, is_mask ? nonzero_coordinates(index.tensor()) : std::vector{index.tensor()});
  }
  require(!dims.empty(), "it needs at least one index");

  // No index is read if the selection is empty along another dimension.
  const auto is_empty = [](const Sym& index) { return index.layout().is_empty(); };
  require<ExecutionError>(
      !any_of(dims, [&](int64_t dim) { return Layout{{x.size(dim)}}.is_surely_empty(); }) ||
          any_of(indices, is_empty),
      "every index is out of range for a dimension of size 0");
  return advanced(x, dims, indices, true);
}

Sym index_select(const Sym& x, int64_t dim, const Sym& index) {
  require(x.rank() > 0 || index.layout().numel() == 1, "a scalar takes exactly one index");
  require(!Layout{{x.size(dim)}}.is_surely_empty() || index.layout().is_empty(),
          "every index is out of range for a dimension of size 0");
  const Sym result = slices(x, dim, index).read();
  return x.rank() == 0 ? result.drop({0}) : result;
}

Sym gather(const Sym& x, int64_t dim, const Sym& index) {
  dim = x.wrap(dim);
  const Layout result = Layout::row_major(index.sizes());
  return result.is_surely_empty() ? x.like(0).copy(x.dtype(), result)
                                  : elements(x, dim, index).read().view(result);
}

Sym take_along_dim(const Sym& x, const Sym& index, std::optional<int64_t> dim) {
  if (!dim) return gather(flattened(x), 0, flattened(index));
  require(x.rank() == index.rank() && x.rank() > 0, "the index must have the input's dimensions");
  const Sym first = x.narrow(*dim, 0, 1);
  const Layout start = first.expand(broadcast_sizes(first.sizes(), index.sizes())).layout();
  // Along a dimension, every index wraps around, as often as it takes.
  Sym places = as_long_index(index);
  if (!decide_equal(x.size(*dim), 0)) places = places % x.tracer().size(x.size(*dim));
  return Selection(x, start, {x.wrap(*dim)}, {places.expand(start.sizes)}, true).read();
}

Sym index_put(Invocation& call, const Sym& x, const Arg& list, const Sym& values, bool accumulate) {
  // One value for the places of one mask needs no size that depends on the data.
  const std::vector<Arg>& indices = list.items();
  if (indices.size() == 1 && indices[0].is<Sym>() && indices[0].tensor().dtype() == DType::kBool &&
      values.layout().numel() == 1 && !accumulate) {
    Sym mask = indices[0].tensor();
    require(
        mask.rank() <= x.rank() &&
            decide_equal(mask.sizes(), Shape(x.sizes().begin(), x.sizes().begin() + mask.rank())),
        "the mask must have the tensor's leading sizes");
    return write(x, where(extended(mask, x.rank()), fill_value(x, values.reshape({})), x));
  }
  const bool is_masked_fill = values.layout().numel() == 1 && !accumulate &&
                              std::ranges::count_if(indices, &Arg::is<Sym>) == 1 &&
                              any_of(indices, [](const Arg& index) {
                                return index.is<Sym>() && index.tensor().dtype() <= DType::kUInt8;
                              });
  if (!is_masked_fill) require_no_overlap(call.arguments[0], Arg::list({list, call.arguments[2]}));
  by_list(x, list).write(values, accumulate ? ScalarOp::kAdd : ScalarOp::kCast);
  return x;
}

Sym one_hot(const Sym& x, const IntExpr& given) {
  require(x.dtype() == DType::kInt64, "it needs an int64 tensor");
  Tracer& tracer = x.tracer();
  const IntExpr count = decide_equal(given, -1) ? tracer.read(aten("max", x)).integer() + 1 : given;
  require(decide_less(0, count), "the number of classes must be positive");
  const Sym classes = checked(x, (x < 0) | (x >= tracer.size(count)),
                              "a class must be at least 0, and less than the number of classes");
  const Sym is_hot = equal(classes.unsqueeze(-1), tracer.iota(count));
  return is_hot.copy(DType::kInt64, Layout::row_major(is_hot.sizes()));
}

}  // namespace

Sym pick(const Sym& x, int64_t dim, const Sym& index) {
  return advanced(x, {dim}, {index}, false).read();
}

void add_indexing(Table& table) {
  table.add(
      "aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
      [](const Sym& x, const Arg& list) {
        const Selection selection = by_list(x, list);
        return selection.read(selection.natural_layout());
      },
      kReadsData);
  table.add("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor", index_select);
  table.add("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
            gather);
  table.add("aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
            take_along_dim);
  table.add("aten::take(Tensor self, Tensor index) -> Tensor", [](const Sym& x, const Sym& places) {
    return advanced(flattened(x), {0}, {as_long_index(places)}, true).read();
  });
  table.add(
      "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
      "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
      [](const Sym& weight, const Sym& indices) {
        require(weight.rank() == 2, "the weight must have two dimensions");
        return advanced(weight, {0}, {indices}, false).read();
      },
      kTakesEmpty);
  table.add(
      "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) "
      "-> Tensor(a!)",
      index_put, kReadsData);
  table.add_on_a_copy("aten::index_put_", false);
  table.add("aten::one_hot(Tensor self, int num_classes=-1) -> Tensor", one_hot);
}

}  // namespace fuseline::ops
