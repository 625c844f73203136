#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

/// The indices may lie in the tensor that is written. The copy stays broadcast where they are.
Sym compact_copy(const Sym& index) {
  const Sym compact = without_repeats(index);
  return compact.copy(index.dtype(), Layout::row_major(compact.sizes())).expand(index.sizes());
}

}  // namespace

Selection::Selection(const Sym& x, Layout start, const Dims& dims, std::vector<Sym> indices,
                     bool wraps)
    : start_(start), window_(x), indices_(std::move(indices)), wraps_(wraps) {
  for (const int64_t dim : dims) {
    start.sizes.push_back(x.sizes()[dim]);
    start.strides.push_back(x.layout().strides[dim]);
  }
  window_ = x.view(std::move(start));
}

Layout Selection::natural_layout() const {
  std::vector<Layout> layouts{start_};
  for (const Sym& index : indices_) layouts.push_back(index.layout());
  return elementwise_layout(layouts);
}

Sym Selection::read(const Layout& layout) const {
  std::vector<Sym> operands{window_};
  append(operands, indices_);
  return window_.tracer().emit({.kind = Primitive::Kind::kGather, .wraps = wraps_}, operands,
                               window_.dtype(), layout);
}

void Selection::write(const Sym& values, ScalarOp op) const {
  require(values.dtype() == window_.dtype(), "the values must be of dtype {}",
          name_of(window_.dtype()));
  std::vector<Sym> operands{window_, values.copy(values.dtype(), Layout::row_major(sizes()))};
  for (const Sym& index : indices_) operands.push_back(compact_copy(index));
  window_.tracer().emit({.kind = Primitive::Kind::kWrite, .op = op, .wraps = wraps_}, operands,
                        window_.dtype(), {});
}

Sym as_index(const Sym& index) {
  require(index.dtype() == DType::kInt64 || index.dtype() == DType::kInt32,
          "indices must be int64 or int32, not {}", name_of(index.dtype()));
  return index.to(DType::kInt64);
}

Sym as_long_index(const Sym& index) {
  require(index.dtype() == DType::kInt64, "indices must be int64, not {}", name_of(index.dtype()));
  return index;
}

Selection advanced(const Sym& x, const Dims& dims, std::vector<Sym> indices, bool wraps) {
  Shape picked;
  for (const Sym& index : indices) picked = broadcast_sizes(picked, index.sizes());
  const int64_t place = dims.back() - dims.front() + 1 == std::ssize(dims) ? dims.front() : 0;

  Layout start = x.drop(dims).layout();
  const int64_t trailing = start.rank() - place;
  start.sizes.insert(start.sizes.begin() + place, picked.begin(), picked.end());
  start.strides.insert(start.strides.begin() + place, picked.size(), 0);
  for (Sym& index : indices) {
    index = as_index(index);
    for (int64_t added = 0; added < trailing; ++added) index = index.unsqueeze(-1);
    index = index.expand(start.sizes);
  }
  return {x, start, dims, indices, wraps};
}

Selection slices(const Sym& x, int64_t dim, const Sym& index, bool wraps) {
  require(index.rank() <= 1, "the index must have at most one dimension");
  return advanced(with_a_dimension(x), {x.wrap(dim)}, {with_a_dimension(index)}, wraps);
}

Selection elements(const Sym& x, int64_t dim, const Sym& index) {
  dim = x.wrap(dim);
  const Sym source = with_a_dimension(x);
  const Sym places = with_a_dimension(as_index(index));
  require(source.rank() == places.rank(), "the index must have as many dimensions as the input");
  for (int64_t other = 0; other < source.rank(); ++other) {
    require(other == dim || !decide_less(source.size(other), places.size(other)),
            "the index is larger than the input in dimension {}", other);
  }
  Layout start{places.sizes(), source.layout().strides, source.layout().offset};
  start.strides[dim] = 0;
  return {source, start, {dim}, {places}, false};
}

}  // namespace fuseline::ops
