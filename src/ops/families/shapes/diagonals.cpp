// Making and reading diagonals and triangles.

#include "ops/compose.h"
#include "ops/families/checks.h"
#include "ops/families/creation/factories.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

Sym diag_embed(const Sym& x, int64_t offset, int64_t first, int64_t second) {
  require(x.rank() > 0, "the tensor has no dimensions");
  require(offset >= -kMaxElements && offset <= kMaxElements, "the offset is too large");
  const Sym line = padded(x, x.rank() - 1, 0, std::abs(offset), x.like(0));
  const Sym rows = positions(line, -1).unsqueeze(-1);
  const Sym columns = positions(line, -1).unsqueeze(-2);
  const Sym square =
      where(equal(columns - rows, Scalar(offset)), line.unsqueeze(offset < 0 ? -2 : -1), 0);
  return aten("movedim", square, Dims{-2, -1}, Dims{first, second}).contiguous();
}

Sym diag(const Sym& x, int64_t offset) {
  require(x.rank() == 1 || x.rank() == 2, "it needs a vector or a matrix");
  return x.rank() == 1 ? diag_embed(x, offset, 0, 1) : aten("diagonal_copy", x, offset);
}

Sym block_diag(Tracer& tracer, std::vector<Sym> blocks) {
  if (blocks.empty())
    return tracer.literal(0).copy(tracer.default_float, Layout::row_major({1, 0}));
  IntExpr after = 0;
  for (Sym& block : blocks) {
    require(block.rank() <= 2, "a block has more than two dimensions");
    block = aten("atleast_2d", block);
    after += block.size(1);
  }
  IntExpr before = 0;
  for (Sym& block : blocks) {
    const IntExpr width = block.size(1);
    after += -width;
    block = padded(block, 1, before, after, block.like(0));
    before += width;
  }
  return cat(blocks, 0);
}

Sym fill_diagonal(const Sym& x, const Arg& given, bool wraps) {
  require(x.rank() >= 2, "it needs at least two dimensions");
  const Sym value = checked_cast(x.tracer(), given, x.dtype());
  if (wraps && x.rank() == 2) {
    const Sym period = x.tracer().size(x.size(1) + 1);
    return write(x, where(equal(positions(x, 0) % period, positions(x, 1)), value, x));
  }
  Sym line = x;
  for (const IntExpr& size : x.sizes()) {
    require(x.rank() == 2 || decide_equal(size, x.size(0)), "all sizes must be equal");
    if (line.rank() > 1) line = aten("diagonal", line);
  }
  return write(line, value);
}

template <bool upper>
Sym triangle(const Sym& x, const IntExpr& diagonal) {
  require(x.rank() >= 2, "it needs at least two dimensions");
  const Sym above = positions(x, -1) - positions(x, -2);
  const Sym limit = x.tracer().size(diagonal);
  return where(upper ? above >= limit : above <= limit, x, 0).contiguous();
}

/// The rows and the columns of a triangle's elements.
template <bool upper>
Sym triangle_indices(Tracer& tracer, int64_t rows, int64_t columns, int64_t offset,
                     FactoryOptions options) {
  check_sizes({rows, columns});
  offset = std::clamp(offset, -rows, columns);
  const Sym inside =
      aten(upper ? "triu" : "tril", tracer.literal(true).expand({rows, columns}), offset);

  // Row r has r + reach elements before the upper triangle, or in the lower one.
  const int64_t reach = offset + !upper;
  const int64_t first = std::clamp<int64_t>(-reach, 0, rows);
  const int64_t full = std::clamp(columns - reach, first, rows);
  const int64_t lower =
      (full - first) * (first + full - 1 + 2 * reach) / 2 + (rows - full) * columns;
  const Sym places = aten("nonzero_static", inside, upper ? rows * columns - lower : lower);
  const DType dtype = options.dtype.value_or(DType::kInt64);
  require_kernel(dtype == DType::kInt32 || dtype == DType::kInt64, dtype);
  return places.transpose(0, 1).copy(dtype, Layout::row_major({2, places.size(0)}));
}

/// The powers from 0 to `count - 1` of each element, along a new dimension.
Sym powers_of(const Sym& x, const IntExpr& count) {
  const Sym factors = where(equal(x.tracer().iota(count), 0), 1, x.unsqueeze(-1));
  return aten("cumprod", factors, -1);
}

}  // namespace

void add_diagonals(Table& table) {
  table.add("aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor",
            diag_embed);
  table.add("aten::diag(Tensor self, int diagonal=0) -> Tensor", diag);
  table.add("aten::diagflat(Tensor self, int offset=0) -> Tensor",
            [](const Sym& x, int64_t offset) { return diag(flattened(x), offset); });
  table.add("aten::block_diag(Tensor[] tensors) -> Tensor", block_diag);
  table.add(unary("trace"), [](const Sym& x) {
    require(x.rank() == 2, "it needs a matrix");
    require_kernel(x.dtype() != DType::kBool, x.dtype());
    return aten("sum", aten("diagonal", x));
  });
  table.add(
      "aten::fill_diagonal_(Tensor(a!) self, Scalar fill_value, bool wrap=False) -> Tensor(a!)",
      fill_diagonal);

  table.add("aten::tril(Tensor self, SymInt diagonal=0) -> Tensor", triangle<false>);
  table.add("aten::triu(Tensor self, SymInt diagonal=0) -> Tensor", triangle<true>);
  table.add_in_place("aten::tril");
  table.add_in_place("aten::triu");
  constexpr std::string_view kCorner = "int row, int col, int offset=0";
  table.add(of_integers(factory("tril_indices", kCorner)), triangle_indices<false>);
  table.add(of_integers(factory("triu_indices", kCorner)), triangle_indices<true>);

  table.add("aten::linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor",
            [](const Sym& x, const std::optional<IntExpr>& given) {
              const IntExpr count = given.value_or(x.size(-1));
              require(decide_less(1, count), "N must be greater than 1");
              require_kernel(x.dtype() != DType::kBool && !is_half(x.dtype()), x.dtype());
              return powers_of(with_a_dimension(x), count);
            });
  table.add("aten::vander(Tensor x, int? N=None, bool increasing=False) -> Tensor",
            [](const Sym& x, const std::optional<IntExpr>& count, bool increasing) {
              require(x.rank() == 1, "it needs a vector");
              const Sym powers = powers_of(x, count.value_or(x.size(0)));
              return increasing ? powers : aten("flip", powers, Dims{1});
            });
}

}  // namespace fuseline::ops
