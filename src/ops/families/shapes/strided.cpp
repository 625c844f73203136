// Operators that deal in strides and storage, and the forms of views that functional graphs have:
// a view as a copy, and a copy with a view written.

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

/// The elements from the first to the last in memory.
IntExpr span_of(const Layout& layout) {
  if (layout.is_empty()) return 0;
  IntExpr span = 1;
  for (int64_t dim = 0; dim < layout.rank(); ++dim)
    span += (layout.sizes[dim] - 1) * layout.strides[dim];
  return span;
}

Layout given_layout(const Shape& sizes, const Shape& strides, const IntExpr& offset) {
  require(sizes.size() == strides.size(), "it needs a stride for each size");
  const Layout layout{settled(sizes), strides, offset};
  check_sizes(layout.sizes);
  require(!decide_less(offset, 0) &&
              !any_of(strides, [](const IntExpr& stride) { return decide_less(stride, 0); }),
          "the strides and the offset cannot be negative");
  for (int64_t dim = 0; dim < layout.rank(); ++dim) {
    const int64_t steps = std::max<int64_t>(estimate(layout.sizes[dim]) - 1, 1);
    require(std::max(estimate(strides[dim]), estimate(offset)) <= kMaxElements / steps,
            "the view is too large");
  }
  return layout;
}

/// `x`, with an offset that counts from the start of its storage in PyTorch. A plan's inputs have
/// that already.
Sym within_storage(const Sym& x) {
  const Tensor& memory = x.storage().tensor;
  const Provenance& provenance = memory.provenance;
  require<Unsupported>(x.dtype() == x.storage().dtype && !x.is_conjugate(),
                       "it counts from the start of a storage of another dtype");
  require<Unsupported>(
      !provenance.is_excerpt && (provenance.storage_offset == 0 || x.tracer().has_data()),
      "the program has only a part of this weight's storage; give the weight memory of its own");
  if (!x.tracer().has_data()) return x;
  Layout layout = x.layout();
  layout.offset += provenance.storage_offset;
  return x.tracer().constant(memory.storage()).view(layout);
}

Sym as_strided(const Sym& given, const Shape& sizes, const Shape& strides,
               const std::optional<IntExpr>& offset) {
  const Sym x = offset ? within_storage(given) : given;
  const Layout layout = given_layout(sizes, strides, offset.value_or(x.layout().offset));
  // Eager's storage may hold more than an input shows.
  require<Unsupported>(
      layout.is_empty() || !decide_less(x.memory().size(0), layout.offset + span_of(layout)),
      "the view reaches outside the memory that the program has of this tensor");
  return x.view(layout);
}

/// A call repeats new sizes and strides on its caller's tensor, but not a new offset.
Arg as_strided_in_place(const Arg& self, const Shape& sizes, const Shape& strides,
                        const std::optional<IntExpr>& offset) {
  const Sym view = as_strided(self.tensor(), sizes, strides, offset);
  require<Unsupported>(
      !offset || decide_equal(*offset, within_storage(self.tensor()).layout().offset),
      "moving a tensor within its storage is not supported");
  self.reshape_in_place(view);
  return self;
}

Sym empty_strided(Tracer& tracer, const Shape& sizes, const Shape& strides,
                  FactoryOptions options) {
  const Layout layout = given_layout(sizes, strides, 0);
  const Layout memory = layout.dense_order() ? layout : Layout::row_major({span_of(layout)});
  return tracer.literal(0).copy(options.dtype.value_or(tracer.default_float), memory).view(layout);
}

Sym empty_permuted(Tracer& tracer, const Shape& sizes, const Dims& order, FactoryOptions options) {
  Dims sorted = order;
  std::ranges::sort(sorted);
  require(order.size() == sizes.size() && std::ranges::adjacent_find(sorted) == sorted.end() &&
              (sorted.empty() || (sorted[0] == 0 && sorted.back() == std::ssize(sizes) - 1)),
          "the layout must name each dimension once");
  check_sizes(sizes);
  return empty_strided(tracer, sizes, Layout::dense(sizes, order).strides, options);
}

/// A copy of `x` within a copy of all its memory.
Sym with_own_storage(const Sym& x) {
  const Sym whole = x.memory();
  return whole.copy(x.dtype(), whole.layout()).view(x.layout());
}

/// A copy that keeps even strides with gaps, but not those that repeat elements.
Sym with_own_elements(const Sym& x) {
  const bool repeats = without_repeats(x).sizes() != x.sizes();
  if (repeats || x.layout().is_empty() || x.layout().dense_order())
    return x.copy(x.dtype(), preserved_layout(x.layout()));
  const Layout span = Layout::row_major({span_of(x.layout())});
  return x.view({span.sizes, span.strides, x.layout().offset})
      .copy(x.dtype(), span)
      .view({x.sizes(), x.layout().strides, 0});
}

/// The name of the node's operator without its namespace and its last word.
std::string_view stem_of(const Invocation& call) {
  const std::string_view kind = call.node.kind;
  const size_t start = kind.find("::") + 2;
  return kind.substr(start, kind.rfind('_') - start);
}

/// `VIEW_scatter`: a copy of `x` in which `VIEW`, with the arguments after `source`, is `source`.
Sym scatter_into_view(const Sym& x, const Sym& source, const Invocation& call) {
  const bool sees_storage =
      stem_of(call) == "as_strided" && without_repeats(x).sizes() == x.sizes();
  const Sym result =
      !sees_storage ? with_own_elements(x)
                    : with_own_storage(call.arguments.back().is<None>() ? x : within_storage(x));
  std::vector<Arg> arguments(call.arguments.begin() + 1, call.arguments.end());
  arguments[0] = result;
  const Sym part = call_aten(x.tracer(), stem_of(call), arguments).tensor();
  require(decide_equal(part.sizes(), source.sizes()), "the source must have the sizes {}",
          to_string(part.sizes()));
  write(part, source);
  return result;
}

/// `VIEW_copy`: a row-major copy of each result of `VIEW`.
Arg copy_of_view(const Invocation& call) {
  const auto copied = [](const Arg& view) {
    return Arg(view.tensor().copy(view.tensor().dtype(), Layout::row_major(view.tensor().sizes())));
  };
  const std::string_view name = stem_of(call) == "view" ? "reshape" : stem_of(call);
  const Arg views = call_aten(call.tracer, name, call.arguments);
  return views.is_sequence() ? Arg::list(mapped(views.items(), copied)) : copied(views);
}

void add_functional_views(Table& table) {
  table.add(
      unary("alias_copy detach_copy t_copy squeeze_copy") +
          "aten::diagonal_copy(Tensor self, int offset=0, int dim1=0, int dim2=1) -> Tensor "
          "aten::expand_copy(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor "
          "aten::narrow_copy(Tensor self, int dim, SymInt start, SymInt length) -> Tensor "
          "aten::permute_copy(Tensor self, int[] dims) -> Tensor "
          "aten::select_copy.int(Tensor self, int dim, SymInt index) -> Tensor "
          "aten::slice_copy.Tensor(Tensor self, int dim=0, SymInt? start=None, SymInt? end=None, "
          "SymInt step=1) -> Tensor "
          "aten::split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[] "
          "aten::split_with_sizes_copy(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[] "
          "aten::squeeze_copy.dim(Tensor self, int dim) -> Tensor "
          "aten::squeeze_copy.dims(Tensor self, int[] dim) -> Tensor "
          "aten::transpose_copy.int(Tensor self, int dim0, int dim1) -> Tensor "
          "aten::unbind_copy.int(Tensor self, int dim=0) -> Tensor[] "
          "aten::unfold_copy(Tensor self, int dimension, int size, int step) -> Tensor "
          "aten::unsqueeze_copy(Tensor self, int dim) -> Tensor "
          "aten::view_copy(Tensor self, SymInt[] size) -> Tensor",
      copy_of_view);
  table.add(
      "aten::as_strided_copy(Tensor self, SymInt[] size, SymInt[] stride, "
      "SymInt? storage_offset=None) -> Tensor",
      copy_of_view, kSeesStorage);
  table.add(
      "aten::as_strided_scatter(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, "
      "SymInt? storage_offset=None) -> Tensor",
      scatter_into_view, kSeesStorage);
  table.add(
      "aten::diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> "
      "Tensor "
      "aten::select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor "
      "aten::slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, "
      "SymInt? end=None, SymInt step=1) -> Tensor",
      scatter_into_view);
  table.add("aten::copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor",
            [](const Sym& x, const Sym& source) { return write(with_own_elements(x), source); });
}

}  // namespace

void add_strided(Table& table) {
  table.add(
      "aten::as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, "
      "SymInt? storage_offset=None) -> Tensor(a)",
      as_strided, kSeesStorage);
  table.add(
      "aten::as_strided_(Tensor(a!) self, SymInt[] size, SymInt[] stride, "
      "SymInt? storage_offset=None) -> Tensor(a!)",
      as_strided_in_place, kResizes | kSeesStorage);
  add_functional_views(table);

  table.add(factory("empty_strided", "SymInt[] size, SymInt[] stride"), empty_strided);
  table.add(factory("empty_permuted", "SymInt[] size, int[] physical_layout"), empty_permuted);
  table.add(factory("new_empty_strided", "Tensor self, SymInt[] size, SymInt[] stride"),
            [](const Sym& x, const Shape& sizes, const Shape& strides, FactoryOptions options) {
              return empty_strided(x.tracer(), sizes, strides, {options.dtype.value_or(x.dtype())});
            });

  table.add(
      "aten::storage_offset(Tensor self) -> int aten::sym_storage_offset(Tensor self) -> SymInt",
      [](const Sym& x) {
        require<Undecided>(x.tracer().knows_offsets(), "a type does not tell the offset");
        return within_storage(x).layout().offset;
      },
      kSeesStorage);
}

}  // namespace fuseline::ops
