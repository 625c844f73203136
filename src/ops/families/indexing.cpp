// Reading and writing elements by tensors of indices.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

/// Elements of a tensor: those at `start`, moved along each of `dims` by the matching index.
class Selection {
 public:
  /// `indices` have the sizes of `start`. If `wraps`, a negative one counts from the end.
  Selection(const Sym& x, Layout start, const Dims& dims, std::vector<Sym> indices, bool wraps)
      : start_(start), window_(x), indices_(std::move(indices)), wraps_(wraps) {
    for (const int64_t dim : dims) {
      start.sizes.push_back(x.sizes()[dim]);
      start.strides.push_back(x.layout().strides[dim]);
    }
    window_ = x.view(std::move(start));
  }

  const Shape& sizes() const { return start_.sizes; }

  /// What eager's advanced indexing gives: it treats the selection as an element-wise operand.
  Layout natural_layout() const {
    std::vector<Layout> layouts{start_};
    for (const Sym& index : indices_) layouts.push_back(index.layout());
    return elementwise_layout(layouts);
  }

  Sym read() const { return read(Layout::row_major(sizes())); }

  Sym read(const Layout& layout) const {
    std::vector<Sym> operands{window_};
    append(operands, indices_);
    return window_.tracer().emit({.kind = Primitive::Kind::kGather, .wraps = wraps_}, operands,
                                 window_.dtype(), layout);
  }

  /// Of several values for one element the last stays, unless they `accumulate`.
  void write(const Sym& values, bool accumulate) const {
    require(values.dtype() == window_.dtype(), "the values must be of dtype {}",
            name_of(window_.dtype()));
    const Layout layout = Layout::row_major(sizes());
    std::vector<Sym> operands{window_, values.copy(values.dtype(), layout)};
    for (const Sym& index : indices_) operands.push_back(compact_copy(index));
    window_.tracer().emit({.kind = Primitive::Kind::kWrite,
                           .op = accumulate ? ScalarOp::kAdd : ScalarOp::kCast,
                           .wraps = wraps_},
                          operands, window_.dtype(), {});
  }

 private:
  /// The indices may lie in the tensor that is written. The copy stays broadcast where they are.
  static Sym compact_copy(const Sym& index) {
    const Sym compact = without_repeats(index);
    return compact.copy(index.dtype(), Layout::row_major(compact.sizes())).expand(index.sizes());
  }

  Layout start_;
  Sym window_;
  std::vector<Sym> indices_;
  bool wraps_;
};

Sym as_index(const Sym& index) {
  require(index.dtype() == DType::kInt64 || index.dtype() == DType::kInt32,
          "indices must be int64 or int32, not {}", name_of(index.dtype()));
  return index.to(DType::kInt64);
}

Sym with_a_dimension(const Sym& x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }
Sym flattened(const Sym& x) { return x.reshape({x.layout().numel()}); }

/// NumPy's advanced indexing: `dims` give way to the broadcast sizes of `indices`, in their place
/// if they are neighbours and else at the front.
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

Selection by_list(const Sym& x, const Arg& list) {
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

  // No index is read if the selection is empty along another dimension.
  const auto is_empty = [](const Sym& index) { return index.layout().is_empty(); };
  require<ExecutionError>(
      !any_of(dims, [&](int64_t dim) { return decide_equal(x.size(dim), 0); }) ||
          any_of(indices, is_empty),
      "every index is out of range for a dimension of size 0");
  return advanced(x, dims, indices, true);
}

/// Whole slices along `dim`, as for `index_select`.
Selection slices(const Sym& x, int64_t dim, const Sym& index, bool wraps = false) {
  require(index.rank() <= 1, "the index must have at most one dimension");
  return advanced(with_a_dimension(x), {x.wrap(dim)}, {with_a_dimension(index)}, wraps);
}

/// An element along `dim` for each of `index`, as for `gather`.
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

Sym index_select(const Sym& x, int64_t dim, const Sym& index) {
  require(x.rank() > 0 || index.layout().numel() == 1, "a scalar takes exactly one index");
  const Sym result = slices(x, dim, index).read();
  return x.rank() == 0 ? result.drop({0}) : result;
}

Sym gather(const Sym& x, int64_t dim, const Sym& index) {
  const Layout result = Layout::row_major(index.sizes());
  return result.is_empty() ? x.like(0).copy(x.dtype(), result)
                           : elements(x, dim, index).read().view(result);
}

Sym take_along_dim(const Sym& x, const Sym& index, std::optional<int64_t> dim) {
  if (!dim) return gather(flattened(x), 0, flattened(index));
  require(x.rank() == index.rank() && x.rank() > 0, "the index must have the input's dimensions");
  const Sym first = x.narrow(*dim, 0, 1);
  const Layout start = first.expand(broadcast_sizes(first.sizes(), index.sizes())).layout();
  return Selection(x, start, {x.wrap(*dim)}, {as_index(index).expand(start.sizes)}, true).read();
}

Sym index_put(const Sym& x, const Arg& list, const Sym& values, bool accumulate) {
  // One value for the places of one mask needs no size that depends on the data.
  const std::vector<Arg>& indices = list.items();
  if (indices.size() == 1 && indices[0].is<Sym>() && indices[0].tensor().dtype() == DType::kBool &&
      values.layout().numel() == 1 && !accumulate) {
    Sym mask = indices[0].tensor();
    require(
        mask.rank() <= x.rank() &&
            decide_equal(mask.sizes(), Shape(x.sizes().begin(), x.sizes().begin() + mask.rank())),
        "the mask must have the tensor's leading sizes");
    while (mask.rank() < x.rank()) mask = mask.unsqueeze(-1);
    return write(x, where(mask, values.reshape({}).to(x.dtype()), x));
  }
  by_list(x, list).write(values, accumulate);
  return x;
}

template <bool accumulate>
Sym scatter(const Sym& x, int64_t dim, const Sym& index, const Arg& source) {
  require_no_repeats(x);
  if (index.layout().is_empty()) return x;
  const Selection selection = elements(x, dim, index);
  Sym values = source.is<Sym>() ? with_a_dimension(source.tensor())
                                : checked_cast(x.tracer(), source, x.dtype());
  for (int64_t other = 0; other < values.rank(); ++other) {
    require(values.rank() == std::ssize(selection.sizes()) &&
                !decide_less(values.size(other), index.size(other)),
            "the source must be at least as large as the index");
    values = values.narrow(other, 0, index.size(other));
  }
  selection.write(values, accumulate);
  return x;
}

Sym write_slices(const Sym& x, int64_t dim, const Sym& index, const Sym& source, bool accumulate) {
  require_no_repeats(x);
  const Selection selection = slices(x, dim, index);
  require(decide_equal(with_a_dimension(source).sizes(), selection.sizes()),
          "the source must have the sizes {}", to_string(selection.sizes()));
  selection.write(source, accumulate);
  return x;
}

Sym index_copy(const Sym& x, int64_t dim, const Sym& index, const Sym& source) {
  return write_slices(x, dim, index, source, false);
}

Sym index_add(const Sym& x, int64_t dim, const Sym& index, const Sym& source, const Sym& alpha) {
  const Sym wide = source.widened();
  return write_slices(x, dim, index, scaled(wide, alpha.to(wide.dtype())).to(source.dtype()), true);
}

Sym index_fill(const Sym& x, int64_t dim, const Sym& index, const Arg& value) {
  require(!value.is<Sym>() || value.tensor().rank() == 0, "the value must have no dimensions");
  slices(x, dim, index, true).write(checked_cast(x.tracer(), value, x.dtype()), false);
  return x;
}

void add_indexed_writes(Table& table) {
  table.add(
      "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) "
      "-> Tensor(a!)",
      index_put);
  table.add(
      "aten::scatter_.src(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!) "
      "aten::scatter_.value(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)",
      scatter<false>);
  table.add("aten::scatter_add_(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)",
            scatter<true>);
  table.add(
      "aten::index_copy_(Tensor(a!) self, int dim, Tensor index, Tensor source) -> Tensor(a!)",
      index_copy);
  table.add(
      "aten::index_add_(Tensor(a!) self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) "
      "-> Tensor(a!)",
      index_add);
  table.add(
      "aten::index_fill_.int_Scalar(Tensor(a!) self, int dim, Tensor index, Scalar value) -> "
      "Tensor(a!) "
      "aten::index_fill_.int_Tensor(Tensor(a!) self, int dim, Tensor index, Tensor value) -> "
      "Tensor(a!)",
      index_fill);
  for (const char* name : {"aten::index_put_", "aten::index_fill_"})
    table.add_on_a_copy(name, false);
  for (const char* name :
       {"aten::scatter_", "aten::scatter_add_", "aten::index_copy_", "aten::index_add_"})
    table.add_on_a_copy(name, true);
}

}  // namespace

Sym pick(const Sym& x, int64_t dim, const Sym& index) {
  return advanced(x, {dim}, {index}, false).read();
}

void add_indexing(Table& table) {
  table.add("aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
            [](const Sym& x, const Arg& list) {
              const Selection selection = by_list(x, list);
              return selection.read(selection.natural_layout());
            });
  table.add("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor", index_select);
  table.add("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
            gather);
  table.add("aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
            take_along_dim);
  table.add("aten::take(Tensor self, Tensor index) -> Tensor", [](const Sym& x, const Sym& places) {
    return advanced(flattened(x), {0}, {places}, true).read();
  });
  table.add(
      "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
      "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
      [](const Sym& weight, const Sym& indices) {
        require(weight.rank() == 2, "the weight must have two dimensions");
        return advanced(weight, {0}, {indices}, false).read();
      });
  add_indexed_writes(table);
}

}  // namespace fuseline::ops
