// Operators that put tensors, or copies of one, side by side.

#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

Sym stack(const std::vector<Sym>& parts, int64_t dim) {
  return cat(mapped(parts, [&](const Sym& part) { return part.unsqueeze(dim); }), dim);
}

Sym with_rank(Sym x, int64_t rank) {
  while (x.rank() < rank) x = x.unsqueeze(0);
  return x;
}

/// A row-major copy of `x` in which each dimension is repeated as a whole, or element by element.
Sym repeated(const Sym& x, const Shape& repeats, bool whole) {
  Layout spread{.offset = x.layout().offset};
  Shape sizes;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const IntExpr& stride = x.layout().strides[dim];
    append(spread.sizes,
           whole ? Shape{repeats[dim], x.size(dim)} : Shape{x.size(dim), repeats[dim]});
    append(spread.strides, whole ? Shape{0, stride} : Shape{stride, 0});
    sizes.push_back(x.size(dim) * repeats[dim]);
  }
  return x.view(spread)
      .copy(x.dtype(), Layout::row_major(spread.sizes))
      .view(Layout::row_major(sizes));
}

Sym repeat(const Sym& x, const Shape& repeats) {
  require(std::ssize(repeats) >= x.rank(), "it needs a count for each dimension");
  return repeated(with_rank(x, std::ssize(repeats)), repeats, true);
}

Sym tile(const Sym& x, Shape repeats) {
  while (std::ssize(repeats) < x.rank()) repeats.insert(repeats.begin(), 1);
  return repeat(x, repeats);
}

/// `shift` modulo `size`. The usual shift, of less than one turn, needs no division.
IntExpr within_turn(const IntExpr& shift, const IntExpr& size) {
  const IntExpr forward = decide_less(shift, 0) ? shift + size : shift;
  return decide_less(forward, 0) || decide_less(size, forward) ? floor_mod(shift, size) : forward;
}

Sym roll(const Sym& x, const Shape& shifts, const Dims& dims) {
  if (dims.empty()) return roll(flattened(x), shifts, {0}).reshape(x.sizes());
  require(shifts.size() == dims.size(), "it needs as many shifts as dimensions");
  if (x.layout().is_empty()) return x.copy(x.dtype(), preserved_layout(x.layout()));
  Sym result = x;
  for (size_t index = 0; index < dims.size(); ++index) {
    const int64_t dim = x.wrap(dims[index]);
    const IntExpr moved = within_turn(shifts[index], x.size(dim));
    const IntExpr kept = x.size(dim) - moved;
    result = concatenate({result.narrow(dim, kept, moved), result.narrow(dim, 0, kept)}, dim);
  }
  return result;
}

Sym flip(const Sym& x, const Dims& dims) {
  Sym result = x;
  for (const int64_t dim : wrap_dims(x, dims)) {
    if (x.rank() > 0 && x.size(dim) != 0) result = reversed(result, dim);
  }
  return result.copy(x.dtype(), preserved_layout(x.layout()));
}

}  // namespace

Sym reversed(const Sym& x, int64_t dim) {
  Layout layout = x.layout();
  layout.offset += (x.size(dim) - 1) * layout.strides[dim];
  layout.strides[dim] = -layout.strides[dim];
  return x.view(layout);
}

Sym cat(std::vector<Sym> parts, int64_t dim) {
  require(!parts.empty(), "it needs at least one tensor");
  DType dtype = parts[0].dtype();
  for (const Sym& part : parts) {
    require(part.rank() > 0, "a tensor without dimensions cannot be concatenated");
    dtype = promote_types(dtype, part.dtype());
  }

  // A tensor of the sizes [0] goes with any other.
  const Sym first = parts[0];
  const size_t skipped =
      std::erase_if(parts, [](const Sym& part) { return part.sizes() == Shape{0}; });
  if (parts.empty()) return first.copy(dtype, Layout::row_major({0}));
  const Sym joined = concatenate(mapped(parts, [&](const Sym& part) { return part.to(dtype); }),
                                 parts[0].wrap(dim));
  return skipped > 0 ? joined.contiguous() : joined;
}

Sym repeat_interleave(const Sym& x, const IntExpr& count, std::optional<int64_t> dim) {
  require(!dim || x.rank() > 0, "the tensor has no dimensions");
  const Sym source = dim ? x : flattened(x);
  Shape repeats(source.rank(), 1);
  repeats[source.wrap(dim.value_or(0))] = count;
  return repeated(source, repeats, false);
}

void add_joining(Table& table) {
  table.add(
      for_each_name("cat concat concatenate", "aten::{0}(Tensor[] tensors, int dim=0) -> Tensor"),
      cat, kConcatenates);
  table.add("aten::stack(Tensor[] tensors, int dim=0) -> Tensor", stack);
  table.add("aten::vstack(Tensor[] tensors) -> Tensor", [](const std::vector<Sym>& parts) {
    return cat(mapped(parts, [](const Sym& part) { return with_rank(part, 2); }), 0);
  });
  table.add("aten::hstack(Tensor[] tensors) -> Tensor", [](const std::vector<Sym>& parts) {
    return cat(mapped(parts, [](const Sym& part) { return with_rank(part, 1); }),
               parts.empty() || parts[0].rank() <= 1 ? 0 : 1);
  });

  table.add("aten::repeat(Tensor self, SymInt[] repeats) -> Tensor", repeat);
  table.add("aten::tile(Tensor self, SymInt[] dims) -> Tensor", tile);
  table.add(
      "aten::repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, "
      "SymInt? output_size=None) -> Tensor",
      [](const Sym& x, const IntExpr& count, std::optional<int64_t> dim,
         const std::optional<IntExpr>& promised) {
        const Sym result = repeat_interleave(x, count, dim);
        require(!promised || decide_equal(*promised, result.size(dim.value_or(0))),
                "the output size must be {}", result.size(dim.value_or(0)).str());
        return result;
      });
  table.add("aten::roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor", roll);
  table.add("aten::flip(Tensor self, int[] dims) -> Tensor", flip);
}

}  // namespace fuseline::ops
