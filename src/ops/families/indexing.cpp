#include "ops/table.h"

namespace fuseline::ops {
namespace {

Sym as_index(const Sym& index) {
  require(index.dtype() == DType::kInt64 || index.dtype() == DType::kInt32,
          "indices must be int64 or int32, not {}", name_of(index.dtype()));
  return index.to(DType::kInt64);
}

/// The elements of `x` at `start`, which has the result's sizes, moved along each of `dims` by the
/// matching tensor of `indices`.
Sym gather_from(const Sym& x, Layout start, const Dims& dims, const std::vector<Sym>& indices,
                bool wraps, const Layout& result) {
  for (const int64_t dim : dims) {
    start.sizes.push_back(x.sizes()[dim]);
    start.strides.push_back(x.layout().strides[dim]);
  }
  std::vector<Sym> operands{x.view(std::move(start))};
  append(operands, indices);
  return x.tracer().emit({.kind = Primitive::Kind::kGather, .wraps = wraps}, operands, x.dtype(),
                         result);
}

/// NumPy's advanced indexing: `dims` give way to the broadcast sizes of `indices`, in their place
/// if they are neighbours and else at the front.
Sym take_along(const Sym& x, const Dims& dims, std::vector<Sym> indices, bool wraps,
               bool row_major) {
  Shape picked;
  for (const Sym& index : indices) picked = broadcast_sizes(picked, index.sizes());
  const int64_t place = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;

  Layout start = x.drop(dims).layout();
  const int64_t trailing = start.rank() - place;
  start.sizes.insert(start.sizes.begin() + place, picked.begin(), picked.end());
  start.strides.insert(start.strides.begin() + place, picked.size(), 0);

  std::vector<Layout> layouts{start};
  for (Sym& index : indices) {
    index = as_index(index);
    for (int64_t added = 0; added < trailing; ++added) index = index.unsqueeze(-1);
    index = index.expand(start.sizes);
    layouts.push_back(index.layout());
  }
  return gather_from(x, start, dims, indices, wraps,
                     row_major ? Layout::row_major(start.sizes) : elementwise_layout(layouts));
}

Sym index(const Sym& x, const Arg& list) {
  require(std::ssize(list.items()) <= x.rank(), "there are too many indices");
  Dims dims;
  std::vector<Sym> indices;
  for (int64_t dim = 0; dim < std::ssize(list.items()); ++dim) {
    if (list.items()[dim].is<None>()) continue;
    dims.push_back(dim);
    indices.push_back(list.items()[dim].tensor());
    require<Unsupported>(!is_unsigned(indices.back().dtype()),
                         "indexing by a mask gives a size that depends on the data");
  }
  require(!dims.empty(), "it needs at least one index");
  return take_along(x, dims, indices, true, false);
}

Sym with_a_dimension(const Sym& x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }

Sym index_select(const Sym& x, int64_t dim, const Sym& index) {
  require(index.rank() <= 1, "the index must have at most one dimension");
  require(x.rank() > 0 || index.layout().numel() == 1, "a scalar takes exactly one index");
  const Sym result =
      take_along(with_a_dimension(x), {x.wrap(dim)}, {with_a_dimension(index)}, false, true);
  return x.rank() == 0 ? result.drop({0}) : result;
}

Sym gather(const Sym& x, int64_t dim, const Sym& index) {
  dim = x.wrap(dim);
  const Layout result = Layout::row_major(index.sizes());
  if (result.is_empty()) return x.like(0).copy(x.dtype(), result);

  const Sym source = with_a_dimension(x);
  const Sym places = with_a_dimension(as_index(index));
  require(source.rank() == places.rank(), "the index must have as many dimensions as the input");
  for (int64_t other = 0; other < source.rank(); ++other) {
    require(other == dim || !decide_less(source.size(other), places.size(other)),
            "the index is larger than the input in dimension {}", other);
  }
  Layout start{places.sizes(), source.layout().strides, source.layout().offset};
  start.strides[dim] = 0;
  return gather_from(source, start, {dim}, {places}, false, Layout::row_major(places.sizes()))
      .view(result);
}

Sym take_along_dim(const Sym& x, const Sym& index, std::optional<int64_t> dim) {
  if (!dim) {
    return take_along_dim(x.reshape({x.layout().numel()}), index.reshape({index.layout().numel()}),
                          0);
  }
  require(x.rank() == index.rank() && x.rank() > 0, "the index must have the input's dimensions");
  const int64_t along = x.wrap(*dim);
  Layout start = x.narrow(along, 0, 1).layout();
  start = x.view(start).expand(broadcast_sizes(start.sizes, index.sizes())).layout();
  return gather_from(x, start, {along}, {as_index(index).expand(start.sizes)}, true,
                     Layout::row_major(start.sizes));
}

}  // namespace

void add_indexing(Table& table) {
  table.add("aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor", index);
  table.add("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor", index_select);
  table.add("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
            gather);
  table.add("aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
            take_along_dim);
  table.add("aten::take(Tensor self, Tensor index) -> Tensor", [](const Sym& x, const Sym& places) {
    return take_along(x.reshape({x.layout().numel()}), {0}, {places}, true, true);
  });
  table.add(
      "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
      "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
      [](const Sym& weight, const Sym& indices) {
        require(weight.rank() == 2, "the weight must have two dimensions");
        return take_along(weight, {0}, {indices}, false, true);
      });
}

}  // namespace fuseline::ops
