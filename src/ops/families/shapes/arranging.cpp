// NumPy's ways to stack, split and turn tensors, which are made of the basic views and copies.

#include <numeric>

#include "ops/compose.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

using Tensors = std::vector<Sym>;

template <int rank>
Arg with_rank_at_least(const Arg& given) {
  if (given.is_sequence()) return Arg::list(mapped(given.items(), with_rank_at_least<rank>));
  Sym x = given.tensor();
  if (x.rank() >= rank) return given;
  while (x.rank() < std::min(rank, 2)) x = x.unsqueeze(0);
  return rank == 3 ? x.unsqueeze(2) : x;
}

template <int rank>
void add_at_least(Table& table) {
  table.add(fmt::format("aten::atleast_{0}d(Tensor self) -> Tensor "
                        "aten::atleast_{0}d.Sequence(Tensor[] tensors) -> Tensor[]",
                        rank),
            with_rank_at_least<rank>, kMayAlias);
}

/// `how` is a number of parts, of which the first may be longer by one, or the places to cut at.
Tensors tensor_split(const Sym& x, const Arg& how, int64_t dim) {
  constexpr int64_t kMaxParts = 1 << 20;
  require(x.rank() > 0, "the tensor has no dimensions");
  const IntExpr size = x.size(dim);
  Shape ends;
  if (how.is_sequence()) {
    ends = mapped(how.items(), [](const Arg& place) { return place.integer(); });
    ends.push_back(size);
  } else {
    const int64_t count = pin(how.integer());
    require(count > 0, "the number of parts must be positive");
    require<Unsupported>(count <= kMaxParts, "there can be at most {} parts", kMaxParts);
    for (int64_t part = 1; part <= count; ++part)
      ends.push_back(floor_div(size, count) * part + min(floor_mod(size, count), part));
  }
  IntExpr start = 0;
  return mapped(ends, [&](const IntExpr& end) {
    return aten("slice", x, dim, std::exchange(start, end), end);
  });
}

template <int least_rank, int dim>
void add_even_split(Table& table, std::string_view name) {
  table.add(for_each_name(name,
                          "aten::{0}.int(Tensor(a -> *) self, int sections) -> Tensor(a)[] "
                          "aten::{0}.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]"),
            [](const Sym& x, const Arg& how) {
              require(x.rank() >= least_rank, "it needs at least {} dimensions", least_rank);
              const Tensors parts = tensor_split(x, how, std::min<int64_t>(dim, x.rank() - 1));
              require(
                  how.is_sequence() || decide_equal(parts.front().sizes(), parts.back().sizes()),
                  "the parts would differ in size");
              return parts;
            });
}

Tensors meshgrid(Tensors axes, const std::string& indexing) {
  require(!axes.empty(), "it needs at least one tensor");
  require(indexing == "ij" || indexing == "xy", "the indexing must be 'ij' or 'xy'");
  if (indexing == "xy" && axes.size() > 1) {
    std::swap(axes[0], axes[1]);
    Tensors grids = meshgrid(axes, "ij");
    std::swap(grids[0], grids[1]);
    return grids;
  }
  const Shape sizes = mapped(axes, [](const Sym& axis) { return axis.size(0); });
  Tensors grids;
  for (const Sym& axis : axes) {
    require(axis.rank() <= 1 && axis.dtype() == axes[0].dtype(), "it needs vectors of one dtype");
    Layout layout{sizes, Shape(sizes.size()), axis.layout().offset};
    layout.strides[grids.size()] = with_a_dimension(axis).layout().strides[0];
    grids.push_back(axis.view(layout));
  }
  return grids;
}

Arg cartesian_product(const Arg& list) {
  const Tensors axes = mapped(list.items(), [](const Arg& item) { return item.tensor(); });
  require(all_of(axes, [](const Sym& axis) { return axis.rank() == 1; }), "it needs vectors");
  if (axes.size() == 1) return list.items()[0];
  const auto column = [](const Sym& grid) { return flattened(grid).unsqueeze(1); };
  return cat(mapped(meshgrid(axes, "ij"), column), 1);
}

Sym rot90(const Sym& x, int64_t turns, const Dims& given) {
  require(given.size() == 2 && x.rank() >= 2, "it needs two dimensions");
  const Dims dims = wrap_dims(x, given);
  switch (turns & 3) {
    case 1: return aten("flip", x, Dims{dims[1]}).transpose(dims[0], dims[1]);
    case 2: return aten("flip", x, dims);
    case 3: return aten("flip", x, Dims{dims[0]}).transpose(dims[0], dims[1]);
    default: return x.copy(x.dtype(), Layout::row_major(x.sizes()));
  }
}

template <int dim>
Sym flip_along(const Sym& x) {
  require(x.rank() > dim, "it needs at least {} dimensions", dim + 1);
  return aten("flip", x, Dims{dim});
}

/// Swaps the halves of a spectrum.
template <bool inverse>
Sym shift_spectrum(const Sym& x, const std::optional<Dims>& given) {
  Dims dims(x.rank());
  std::iota(dims.begin(), dims.end(), 0);
  dims = given.value_or(dims);
  return aten("roll", x,
              mapped(dims, [&](int64_t dim) { return floor_div(x.size(dim) + inverse, 2); }), dims);
}

Arg sum_to_size(const Arg& self, const Shape& sizes) {
  const Sym& x = self.tensor();
  const int64_t leading = x.rank() - std::ssize(sizes);
  require(leading >= 0, "the sizes {} do not expand to the tensor's", to_string(sizes));
  Dims dims;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dim >= leading && decide_equal(sizes[dim - leading], x.size(dim))) continue;
    require(dim < leading || decide_equal(sizes[dim - leading], 1),
            "the sizes {} do not expand to the tensor's", to_string(sizes));
    dims.push_back(dim);
  }
  if (dims.empty() && !sizes.empty()) return self;
  return aten("sum", x, dims, true).reshape(sizes);
}

void add_stacks_and_splits(Table& table) {
  table.add("aten::dstack(Tensor[] tensors) -> Tensor", [](const Tensors& parts) {
    return cat(mapped(parts, [](const Sym& part) { return with_rank_at_least<3>(part).tensor(); }),
               2);
  });
  table.add("aten::column_stack(Tensor[] tensors) -> Tensor", [](const Tensors& parts) {
    const auto column = [](const Sym& part) {
      return part.rank() > 1 ? part : with_a_dimension(part).unsqueeze(1);
    };
    return cat(mapped(parts, column), 1);
  });
  table.add(
      "aten::tensor_split.sections(Tensor(a -> *) self, SymInt sections, int dim=0) -> Tensor(a)[] "
      "aten::tensor_split.indices(Tensor(a -> *) self, SymInt[] indices, int dim=0) -> Tensor(a)[]",
      tensor_split);
  add_even_split<1, 1>(table, "hsplit");
  add_even_split<2, 0>(table, "vsplit");
  add_even_split<3, 2>(table, "dsplit");
}

}  // namespace

void add_arranging(Table& table) {
  add_at_least<1>(table);
  add_at_least<2>(table);
  add_at_least<3>(table);
  add_stacks_and_splits(table);

  table.add(
      "aten::meshgrid(Tensor[] tensors) -> Tensor[]",
      [](const Tensors& axes) { return meshgrid(axes, "ij"); }, kMayAlias);
  table.add("aten::meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]", meshgrid,
            kMayAlias);
  table.add("aten::cartesian_prod(Tensor[] tensors) -> Tensor", cartesian_product, kMayAlias);
  table.add("aten::sum_to_size(Tensor self, SymInt[] size) -> Tensor", sum_to_size, kMayAlias);

  table.add("aten::rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor", rot90);
  table.add(unary("flipud"), flip_along<0>);
  table.add(unary("fliplr"), flip_along<1>);
  table.add("aten::fft_fftshift(Tensor self, int[1]? dim=None) -> Tensor", shift_spectrum<false>);
  table.add("aten::fft_ifftshift(Tensor self, int[1]? dim=None) -> Tensor", shift_spectrum<true>);
}

}  // namespace fuseline::ops
