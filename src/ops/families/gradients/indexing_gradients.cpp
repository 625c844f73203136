// The gradients of operators that only pick elements: each goes back to where its element was.

#include "ops/compose.h"
#include "ops/families/gradients/gradients.h"
#include "ops/families/indexing/selection.h"

namespace fuseline::ops {
namespace {

Sym embedding(const Sym& grad, const Sym& indices, const IntExpr& entries, const IntExpr& padding,
              bool by_frequency) {
  require(grad.rank() > 0 && is_integer(indices.dtype()), "it needs rows, and integers as indices");
  Shape sizes = indices.sizes();
  sizes.push_back(grad.size(-1));
  const Sym places = indices.to(DType::kInt64).reshape({indices.layout().numel(), 1});
  Sym rows = incoming(grad, sizes).reshape({places.size(0), grad.size(-1)});

  if (by_frequency) {
    const Sym counts = scattered(rows.like(1).expand(places.sizes()), 0, places, entries);
    rows = rows / pick(counts, 0, places.drop({1}));
  }
  if (padding != -1) rows = where(equal(places, grad.tracer().size(padding)), 0, rows);
  return scattered(rows, 0, places, entries).to(grad.dtype());
}

Sym zeros(const Sym& like, const Shape& sizes) {
  check_sizes(sizes);
  return like.like(0).copy(like.dtype(), Layout::row_major(sizes));
}

/// Zeros of `sizes`, with `grad` in the view that `aten::NAME` takes of them.
template <class... Rest>
Sym through_view(std::string_view name, const Sym& grad, const Shape& sizes, const Rest&... rest) {
  const Sym whole = zeros(grad, sizes);
  write(aten(name, whole, rest...), grad);
  return whole;
}

/// A slice without gaps is padded instead, which fuses with the sum of the parts of a split.
Sym slice_gradient(const Sym& grad, const Shape& sizes, int64_t dim, const IntExpr& start,
                   const IntExpr& end, int64_t step) {
  if (step != 1 || grad.layout().is_empty())
    return through_view("slice", grad, sizes, dim, start, end, step);
  dim = wrap_dim(dim, std::ssize(sizes));
  const Sym part = aten("slice", zeros(grad, sizes), dim, start, end);
  IntExpr before = decide_less(start, 0) ? start + sizes[dim] : start;
  if (decide_less(before, 0)) before = 0;
  return padded(grad.expand(part.sizes()), dim, before, sizes[dim] - before - part.size(dim),
                grad.like(0))
      .copy(grad.dtype(), Layout::row_major(sizes));
}

/// Padding the positions themselves tells where each element came from.
template <bool reflects>
Sym padding(const Sym& grad, const Sym& x, const Shape& widths) {
  const int64_t count = std::ssize(widths) / 2;
  const std::string mode = reflects ? "reflect" : "replicate";
  Sym result = incoming(grad, aten("pad", x, widths, mode).sizes());
  for (int64_t pair = 0; pair < count; ++pair) {
    const int64_t dim = x.rank() - 1 - pair;
    const Shape own{widths[2 * pair], widths[2 * pair + 1]};
    const Sym origins = aten("pad", x.tracer().iota(x.size(dim)).unsqueeze(0), own, mode).drop({0});
    result = scattered(result, dim, lying_along(origins, dim, x.rank()), x.size(dim));
  }
  return result.to(x.dtype());
}

/// The source gave its first elements, in order, to the places of the mask.
Sym masked_scatter_gradient(const Sym& grad, const Sym& mask, const Shape& sizes) {
  const IntExpr count = product(sizes);
  if (decide_equal(count, 0)) return zeros(grad, sizes);
  const Sym is_taken = flattened(mask.to(DType::kBool).expand(grad.sizes()));
  const Sym places = where(is_taken, aten("cumsum", is_taken, 0) - 1, 0);
  return scattered(where(is_taken, flattened(grad).widened(), 0), 0, places, count)
      .to(grad.dtype())
      .reshape(sizes);
}

}  // namespace

void add_indexing_gradients(Table& table) {
  table.add(
      "aten::embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
      "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
      embedding);

  table.add(
      "aten::masked_scatter_backward(Tensor grad_output, Tensor mask, SymInt[] sizes) -> Tensor",
      masked_scatter_gradient);

  const auto of_view = [](std::string_view name, std::string_view rest) {
    return fmt::format("aten::{}_backward(Tensor grad_output, SymInt[] input_sizes, {}) -> Tensor",
                       name, rest);
  };
  table.add(of_view("slice", "int dim, SymInt start, SymInt end, SymInt step"), slice_gradient);
  table.add(of_view("select", "int dim, SymInt index"),
            [](const Sym& grad, const Shape& sizes, int64_t dim, const IntExpr& index) {
              return through_view("select", grad, sizes, dim, index);
            });
  table.add(of_view("diagonal", "int offset, int dim1, int dim2"),
            [](const Sym& grad, const Shape& sizes, int64_t offset, int64_t first, int64_t second) {
              return through_view("diagonal", grad, sizes, offset, first, second);
            });

  for (int count = 1; count <= 3; ++count) {
    const auto of_padding = [&](std::string_view mode) {
      return fmt::format(
          "aten::{}_pad{}d_backward(Tensor grad_output, Tensor self, SymInt[{}] padding) -> Tensor",
          mode, count, 2 * count);
    };
    table.add(of_padding("reflection"), padding<true>);
    table.add(of_padding("replication"), padding<false>);
  }
}

}  // namespace fuseline::ops
