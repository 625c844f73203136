// Operators that only give the same memory other sizes and strides.

#include "ops/families/axes.h"
#include "ops/families/creation/factories.h"
#include "ops/table.h"

namespace fuseline::ops {
namespace {

/// `sizes`, with a -1 replaced by what gives them `count` elements.
Shape complete_sizes(Tracer& tracer, Shape sizes, const IntExpr& count) {
  sizes = settled(std::move(sizes));
  const Shape given = sizes;
  const auto inferred = std::find(sizes.begin(), sizes.end(), IntExpr(-1));
  if (inferred != sizes.end()) *inferred = 1;
  check_sizes(sizes);
  if (inferred != sizes.end()) {
    tracer.require_less(0, product(sizes),
                        fmt::format("the -1 in {} could be any size", to_string(given)));
    *inferred = floor_div(count, product(sizes));
  }
  require(decide_equal(product(sizes), count), "the sizes {} do not suit {} elements",
          to_string(given), count.str());
  return sizes;
}

Sym view(const Sym& x, const Shape& sizes) {
  const std::optional<Layout> layout =
      x.layout().reshaped(complete_sizes(x.tracer(), sizes, x.layout().numel()));
  if (!layout) {
    fail("the strides {} allow no such view; use reshape", to_string(x.layout().strides));
  }
  return x.view(*layout);
}

Sym reshape(const Sym& x, const Shape& sizes) {
  return x.reshape(complete_sizes(x.tracer(), sizes, x.layout().numel()));
}

/// `x`'s sizes with `[first, last]` replaced.
Shape spliced(const Sym& x, int64_t first, int64_t last, const Shape& middle) {
  Shape sizes(x.sizes().begin(), x.sizes().begin() + first);
  append(sizes, middle);
  sizes.insert(sizes.end(), x.sizes().begin() + last + 1, x.sizes().end());
  return sizes;
}

Arg flatten(const Arg& self, int64_t first, int64_t last) {
  const Sym& x = self.tensor();
  first = x.wrap(first);
  last = x.wrap(last);
  require(first <= last, "the start dimension comes after the end dimension");
  if (x.rank() == 0) return x.unsqueeze(0);
  if (first == last) return self;
  const IntExpr count = product({x.sizes().begin() + first, x.sizes().begin() + last + 1});
  return x.reshape(spliced(x, first, last, {count}));
}

Sym unflatten(const Sym& x, int64_t dim, const Shape& sizes) {
  require(x.rank() > 0 && !sizes.empty(), "it needs a dimension and at least one size");
  return view(x,
              spliced(x, x.wrap(dim), x.wrap(dim), complete_sizes(x.tracer(), sizes, x.size(dim))));
}

Sym expand(const Sym& x, Shape sizes) {
  sizes = settled(std::move(sizes));
  for (int64_t back = 1; back <= std::min(x.rank(), std::ssize(sizes)); ++back) {
    if (sizes.end()[-back] == -1) sizes.end()[-back] = x.size(-back);
  }
  return x.expand(sizes);
}

Sym squeeze(const Sym& x, const Dims& dims) {
  Dims dropped = wrap_dims(x, dims);
  std::erase_if(dropped, [&](int64_t dim) { return !decide_equal(x.size(dim), 1); });
  return x.drop(dropped);
}

Sym permute(const Sym& x, const Dims& dims) {
  require(std::ssize(dims) == x.rank(), "it needs each of the {} dimensions once", x.rank());
  return x.permute(wrap_dims(x, dims));
}

Sym movedim(const Sym& x, const Dims& sources, const Dims& destinations) {
  require(sources.size() == destinations.size(), "it needs as many sources as destinations");
  const Dims from = wrap_dims(x, sources);
  const Dims to = wrap_dims(x, destinations);
  Dims order = dims_between(0, x.rank());
  std::erase_if(order, [&](int64_t dim) { return contains(from, dim); });
  for (int64_t place = 0; place < x.rank(); ++place) {
    const auto moved = std::find(to.begin(), to.end(), place);
    if (moved != to.end()) order.insert(order.begin() + place, from[moved - to.begin()]);
  }
  return x.permute(order);
}

IntExpr from_front(const IntExpr& index, const IntExpr& size) {
  return decide_less(index, 0) ? index + size : index;
}

IntExpr clamped(const IntExpr& index, const IntExpr& low, const IntExpr& high) {
  if (has_data_size({index, high})) return min(max(index, low), high);
  if (decide_less(index, low)) return low;
  return provably_at_most(index, high) || decide_less(index, high) ? index : high;
}

/// `count` elements of `dim`, from `start` on and `step` apart.
Sym stepped(const Sym& x, int64_t dim, const IntExpr& start, const IntExpr& count, int64_t step) {
  require(step > 0, "the step must be positive");
  Layout layout = x.narrow(dim, start, count).layout();
  if (count != 0 && count != 1) layout.strides[x.wrap(dim)] *= step;
  return x.view(layout);
}

Sym slice(const Sym& x, int64_t dim, const std::optional<IntExpr>& start,
          const std::optional<IntExpr>& end, int64_t step) {
  const IntExpr size = x.size(dim);
  const IntExpr from = from_front(start.value_or(0), size);
  const IntExpr to = from_front(end.value_or(size), size);
  const IntExpr first = clamped(from, 0, size);
  const int64_t divisor = std::clamp<int64_t>(step, 1, kMaxElements);
  // In this form, `x[1:]` and `x[:-1]` can be seen to have one size.
  if (is_data_size(size) && provably_at_most(0, from))
    return stepped(x, dim, first, ceil_div(max(min(to, size) - from, 0), divisor), step);
  const IntExpr last = clamped(to, first, size);
  return stepped(x, dim, first, ceil_div(last - first, divisor), step);
}

Sym narrow(const Sym& x, int64_t dim, const IntExpr& start, const IntExpr& length) {
  const IntExpr first = from_front(start, x.size(dim));
  require(!decide_less(first, 0) && !decide_less(length, 0) &&
              !decide_less(x.size(dim) - first, length),
          "the range does not lie within the size {}", x.size(dim).str());
  return x.narrow(dim, first, length);
}

Sym select_index(const Sym& x, int64_t dim, const IntExpr& index) {
  const IntExpr position = from_front(index, x.size(dim));
  if (is_data_size(x.size(dim))) {
    x.tracer().require_less(-1, position, "the index is out of range");
    x.tracer().require_less(position, x.size(dim), "the index is out of range");
  } else if (decide_less(position, 0) || !decide_less(position, x.size(dim))) {
    fail("{}", index_error(pin(index), pin(x.size(dim))));
  }
  return x.narrow(dim, position, 1).drop({x.wrap(dim)});
}

/// Each part is an object of its own.
int64_t checked_parts(int64_t count) {
  constexpr int64_t kMaxParts = 1 << 20;
  require<Unsupported>(count <= kMaxParts, "a tensor can be split into at most {} parts",
                       kMaxParts);
  return count;
}

std::vector<Sym> split_with_sizes(const Sym& x, const Shape& lengths, int64_t dim) {
  IntExpr start;
  std::vector<Sym> parts;
  for (const IntExpr& length : lengths) {
    parts.push_back(narrow(x, dim, start, length));
    start += length;
  }
  require(decide_equal(start, x.size(dim)), "the sizes must add up to {}", x.size(dim).str());
  return parts;
}

/// Parts of `length`, but for the last. A dimension of size 0 gives `empty_parts` of them.
std::vector<Sym> split_evenly(const Sym& x, const IntExpr& length, int64_t dim,
                              int64_t empty_parts) {
  const IntExpr size = x.size(dim);
  const bool is_empty = decide_equal(size, 0);
  require(decide_less(is_empty ? -1 : 0, length), "the size of a part must be positive");
  const int64_t count = is_empty ? empty_parts : pin(ceil_div(size, length));
  Shape lengths(checked_parts(count), is_empty ? 0 : length);
  lengths.back() = size - lengths[0] * (count - 1);
  return split_with_sizes(x, lengths, dim);
}

std::vector<Sym> chunk(const Sym& x, int64_t chunks, int64_t dim) {
  require(chunks > 0 && chunks <= kMaxElements, "the number of chunks must be positive");
  return split_evenly(x, ceil_div(x.size(dim), chunks), dim, chunks);
}

std::vector<Sym> unbind(const Sym& x, int64_t dim) {
  std::vector<Sym> parts;
  for (int64_t index = 0; index < checked_parts(pin(x.size(dim))); ++index)
    parts.push_back(select_index(x, dim, index));
  return parts;
}

Sym diagonal(const Sym& x, int64_t offset, int64_t first, int64_t second) {
  const Dims dims = wrap_dims(x, {first, second});
  offset = std::clamp(offset, -kMaxElements, kMaxElements);
  const Sym rows = slice(x, first, std::max<int64_t>(-offset, 0), {}, 1);
  const Sym corner = slice(rows, second, std::max<int64_t>(offset, 0), {}, 1);
  Layout layout = corner.drop(dims).layout();
  layout.sizes.push_back(clamped(corner.size(first), 0, corner.size(second)));
  layout.strides.push_back(x.layout().strides[dims[0]] + x.layout().strides[dims[1]]);
  return x.view(layout);
}

Sym unfold(const Sym& x, int64_t dim, int64_t size, int64_t step) {
  require(size >= 0 && step > 0 && !decide_less(x.size(dim), size),
          "the window must fit, and the step be positive");
  if (x.rank() == 0) return x.unsqueeze(0).narrow(0, 0, size);
  Layout layout = stepped(x, dim, 0, floor_div(x.size(dim) - size, step) + 1, step).layout();
  layout.sizes.emplace_back(size);
  layout.strides.push_back(x.layout().strides[x.wrap(dim)]);
  return x.view(layout);
}

Arg resize(const Arg& self, const Shape& sizes, std::optional<int64_t> format) {
  const Sym& x = self.tensor();
  if (decide_equal(sizes, x.sizes()) && !format) return self;
  require(format != kPreserveFormat, "it needs a memory format other than preserve_format");
  check_sizes(sizes);
  Layout layout = formatted(Layout::row_major(sizes), format);
  layout.offset = x.layout().offset;
  const Layout& whole = x.storage().layout;
  require<Unsupported>(
      whole.dense_order() && !decide_less(x.memory().size(0), layout.offset + layout.numel()),
      "growing a tensor beyond its memory is not supported");
  self.reshape_in_place(x.view(layout));
  return self;
}

void add_reshaping(Table& table) {
  table.add("aten::view(Tensor(a) self, SymInt[] size) -> Tensor(a)", view);
  table.add("aten::_unsafe_view(Tensor self, SymInt[] size) -> Tensor", view, kMayAlias);
  table.add("aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)", reshape);
  table.add("aten::view_as(Tensor(a) self, Tensor other) -> Tensor(a)",
            [](const Sym& x, const Sym& other) { return view(x, other.sizes()); });
  table.add("aten::reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)",
            [](const Sym& x, const Sym& other) { return reshape(x, other.sizes()); });
  table.add(
      "aten::flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)",
      flatten);
  table.add("aten::ravel(Tensor(a) self) -> Tensor(a)",
            [](const Sym& x) { return flatten(x.contiguous(), 0, -1); });
  table.add("aten::unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)", unflatten);
  table.add(
      "aten::expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a) "
      "aten::broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)",
      expand);
  table.add("aten::expand_as(Tensor(a) self, Tensor other) -> Tensor(a)",
            [](const Sym& x, const Sym& other) { return x.expand(other.sizes()); });
  table.add("aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)",
            [](const Sym& x, int64_t dim) { return x.unsqueeze(dim); });
  table.add("aten::squeeze(Tensor(a) self) -> Tensor(a)",
            [](const Sym& x) { return squeeze(x, dims_between(0, x.rank())); });
  table.add(
      "aten::squeeze.dim(Tensor(a) self, int dim) -> Tensor(a) "
      "aten::squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)",
      squeeze);
}

void add_permuting(Table& table) {
  table.add("aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)", permute);
  table.add(for_each_name("transpose.int swapdims",
                          "aten::{0}(Tensor(a) self, int dim0, int dim1) -> Tensor(a)") +
                "aten::swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)",
            [](const Sym& x, int64_t a, int64_t b) { return x.transpose(a, b); });
  table.add("aten::t(Tensor(a) self) -> Tensor(a)", [](const Sym& x) {
    require(x.rank() <= 2, "it needs at most two dimensions");
    return x.transpose(0, -1);
  });
  table.add("aten::mT(Tensor(a) self) -> Tensor(a)",
            [](const Sym& x) { return x.rank() == 0 ? x : x.transpose(-2, -1); });
  table.add("aten::numpy_T(Tensor(a) self) -> Tensor(a)", [](const Sym& x) {
    const Dims dims = dims_between(0, x.rank());
    return x.permute({dims.rbegin(), dims.rend()});
  });
  table.add(for_each_name("movedim moveaxis",
                          "aten::{0}.int(Tensor(a) self, int source, int destination) -> Tensor(a) "
                          "aten::{0}.intlist(Tensor(a) self, int[] source, int[] destination) "
                          "-> Tensor(a)"),
            movedim);
}

void add_slicing(Table& table) {
  table.add(
      "aten::slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, "
      "SymInt step=1) -> Tensor(a)",
      slice);
  table.add("aten::narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)",
            narrow);
  table.add("aten::select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)", select_index);
  table.add("aten::split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
            [](const Sym& x, const IntExpr& length, int64_t dim) {
              return split_evenly(x, length, dim, 1);
            });
  table.add(
      "aten::split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[] "
      "aten::split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
      split_with_sizes);
  table.add("aten::chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]", chunk);
  table.add("aten::unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]", unbind);
  table.add("aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
            diagonal);
  table.add("aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)", unfold);
}

}  // namespace

void add_views(Table& table) {
  // `alias` and `detach` give a new object, and the others `self`. A later `t_` would show which.
  constexpr std::string_view kIdentity = "aten::{0}(Tensor(a) self) -> Tensor(a)";
  table.add(for_each_name("alias detach", kIdentity), [](const Sym& x) { return x; });
  table.add(for_each_name("lift_fresh resolve_neg", kIdentity), [](const Arg& x) { return x; });
  table.add(for_each_name("positive", kIdentity), [](const Arg& x) {
    require(x.tensor().dtype() != DType::kBool, "it is not defined for bool");
    return x;
  });
  table.add(
      "aten::broadcast_tensors(Tensor[] tensors) -> Tensor[]",
      [](const Arg& list) {
        Shape sizes;
        for (const Arg& x : list.items()) sizes = broadcast_sizes(sizes, x.tensor().sizes());
        return Arg::list(mapped(list.items(), [&](const Arg& x) {
          return x.tensor().sizes() == sizes ? x : Arg(x.tensor().expand(sizes));
        }));
      },
      kMayAlias);
  add_reshaping(table);
  add_permuting(table);
  add_slicing(table);
  for (const char* name : {"aten::t", "aten::transpose", "aten::squeeze", "aten::unsqueeze"})
    table.add_in_place(name);
  table.add(
      "aten::resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None) -> "
      "Tensor(a!)",
      resize, kResizes);
}

}  // namespace fuseline::ops
