#pragma once

#include <optional>
#include <vector>

#include "fuseline/tensor/int_expr.h"
#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// Where the elements of a tensor lie in the memory that it views, counted in elements.
struct Layout {
  Shape sizes;
  Shape strides;
  IntExpr offset;

  static Layout of(const Tensor& tensor);
  static Layout row_major(const Shape& sizes);

  /// A layout without gaps whose dimensions nest in `order`, outermost first.
  static Layout dense(const Shape& sizes, const Dims& order);

  /// A dense layout of at least two dimensions whose second is innermost.
  static Layout channels_last(const Shape& sizes);

  int64_t rank() const { return std::ssize(sizes); }
  IntExpr numel() const { return product(sizes); }
  bool is_empty() const;

  /// For a shortcut that need not be taken: it adds no guard on a size that `may_be_zero`.
  bool is_surely_empty() const;

  bool is_constant() const;

  /// The dimensions whose size is not 1, outermost first, if they fill their memory exactly once.
  std::optional<Dims> dense_order() const;
  bool is_row_major() const;

  IntExpr address(const Shape& coordinates) const;

  /// The coordinates of the element at `address`, for a dense layout.
  Shape coordinates(const IntExpr& address) const;

  /// Where `other`, of the same sizes, has the element that this dense layout has at `address`.
  IntExpr translate(const IntExpr& address, const Layout& other) const;

  /// The same elements in row-major order under other sizes, if strides can express that.
  std::optional<Layout> reshaped(const Shape& new_sizes) const;

  bool operator==(const Layout&) const = default;
};

/// A new loop variable for each of `sizes`, or 0 for a size of 1.
Shape coordinate_variables(const Shape& sizes);

/// The layout of `sizes` that has the element at `variables` at `address`, if strides can express
/// that.
std::optional<Layout> linear_layout(const IntExpr& address, const Shape& variables,
                                    const Shape& sizes);

/// Throws if a constant size is negative, or the sizes pass the limits of a tensor.
void check_sizes(const Shape& sizes);

/// The layout that eager PyTorch gives the result of an element-wise operator whose operands,
/// already broadcast, have these layouts.
Layout elementwise_layout(const std::vector<Layout>& operands);

}  // namespace fuseline
