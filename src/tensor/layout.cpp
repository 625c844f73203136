#include "fuseline/tensor/layout.h"

#include <algorithm>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "tensor/bounded_sizes.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

Dims ascending(int64_t count) {
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

/// Positive if the operands want `a` outside `b`, negative if inside, and 0 if none of them says.
int nesting(const std::vector<Layout>& operands, int64_t a, int64_t b) {
  for (const Layout& operand : operands) {
    const int64_t first = std::abs(estimate(operand.strides[a]));
    const int64_t second = std::abs(estimate(operand.strides[b]));
    if (first == 0 || second == 0) continue;
    if (first != second) return first > second ? 1 : -1;
    // The sizes break a tie. Beside a size of 1 the order does not show, and needs no guard.
    const IntExpr& outer = operand.sizes[a];
    const IntExpr& inner = operand.sizes[b];
    const bool overlaps = operand.strides[a] == operand.strides[b] && outer != 1 && inner != 1;
    if (overlaps ? decide_less(inner, outer) : estimate(outer) > estimate(inner)) return 1;
  }
  return 0;
}

}  // namespace

Layout Layout::of(const Tensor& tensor) {
  return {Shape(tensor.sizes().begin(), tensor.sizes().end()),
          Shape(tensor.strides().begin(), tensor.strides().end()), 0};
}

Layout Layout::row_major(const Shape& sizes) { return dense(sizes, ascending(std::ssize(sizes))); }

Layout Layout::dense(const Shape& sizes, const Dims& order) {
  Layout layout{sizes, Shape(sizes.size()), 0};
  IntExpr stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    layout.strides[*dim] = stride;
    if (sizes[*dim] != 0) stride *= sizes[*dim];
  }
  return layout;
}

Layout Layout::channels_last(const Shape& sizes) {
  Dims order = ascending(std::ssize(sizes));
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return dense(sizes, order);
}

bool Layout::is_empty() const {
  return any_of(sizes, [](const IntExpr& size) { return decide_equal(size, 0); });
}

bool Layout::is_surely_empty() const {
  return any_of(sizes, [](const IntExpr& size) {
    return !may_be_zero(size) && !is_data_size(size) && decide_equal(size, 0);
  });
}

bool Layout::is_constant() const {
  const auto is_known = [](const IntExpr& number) { return number.is_constant(); };
  return all_of(sizes, is_known) && all_of(strides, is_known) && is_known(offset);
}

std::optional<Dims> Layout::dense_order() const {
  Dims left = ascending(rank());
  std::erase_if(left, [&](int64_t dim) { return sizes[dim] == 1; });
  if (contains(sizes, 0)) return left;

  Dims order;
  for (IntExpr stride = 1; !left.empty();) {
    const auto next =
        std::find_if(left.begin(), left.end(), [&](int64_t dim) { return strides[dim] == stride; });
    if (next == left.end()) return std::nullopt;
    stride *= sizes[*next];
    order.insert(order.begin(), *next);
    left.erase(next);
  }
  return order;
}

bool Layout::is_row_major() const {
  const std::optional<Dims> order = dense_order();
  return order && std::is_sorted(order->begin(), order->end());
}

IntExpr Layout::address(const Shape& coordinates) const {
  IntExpr result = offset;
  for (int64_t dim = 0; dim < rank(); ++dim) result += coordinates[dim] * strides[dim];
  return result;
}

Shape Layout::coordinates(const IntExpr& address) const {
  Shape result(rank());
  const Dims order = dense_order().value();
  for (const int64_t dim : order) {
    result[dim] = floor_div(address, strides[dim]);
    if (dim != order.front()) result[dim] = floor_mod(result[dim], sizes[dim]);
  }
  return result;
}

IntExpr Layout::translate(const IntExpr& address, const Layout& other) const {
  // Dimensions that follow each other in both layouts count as one, which spares a division.
  Shape merged_sizes;
  Shape merged_strides;
  const Dims order = dense_order().value();
  for (const int64_t dim : order) {
    if (!merged_sizes.empty() && merged_strides.back() == other.strides[dim] * sizes[dim]) {
      merged_sizes.back() *= sizes[dim];
      merged_strides.back() = other.strides[dim];
    } else {
      merged_sizes.push_back(sizes[dim]);
      merged_strides.push_back(other.strides[dim]);
    }
  }
  const Layout merged{merged_sizes, merged_strides, other.offset};
  return merged.address(row_major(merged_sizes).coordinates(address));
}

std::optional<Layout> Layout::reshaped(const Shape& new_sizes) const {
  Layout result = row_major(new_sizes);
  result.offset = offset;
  if (is_surely_empty()) return new_sizes == sizes ? *this : result;

  // Strides that suit large sizes suit 0 and 1 too, so a size from the data is taken to be large.
  const bool is_general = has_data_size(sizes);
  const auto is_equal = [&](const IntExpr& a, const IntExpr& b) {
    return is_general ? a == b : decide_equal(a, b);
  };
  const auto is_less = [&](const IntExpr& a, const IntExpr& b) {
    return is_general ? estimate(a) < estimate(b) : decide_less(a, b);
  };

  // From the inside out, each run of evenly spaced elements must be used up by whole dimensions.
  int64_t next = std::ssize(new_sizes) - 1;
  for (int64_t dim = rank() - 1; dim >= 0;) {
    const IntExpr& step = strides[dim];
    IntExpr run = sizes[dim];
    for (--dim; dim >= 0 && (sizes[dim] == 1 || is_equal(strides[dim], run * step)); --dim) {
      run *= sizes[dim];
    }
    IntExpr used = 1;
    for (; next >= 0 && (new_sizes[next] == 1 || (used != run && dim < 0) || is_less(used, run));
         --next) {
      result.strides[next] = used * step;
      used *= new_sizes[next];
    }
    if (!is_equal(used, run)) return std::nullopt;
  }
  return result;
}

Shape coordinate_variables(const Shape& sizes) {
  return mapped(sizes, [](const IntExpr& size) {
    return size == 1 ? IntExpr(0) : IntExpr::variable("coordinate", size);
  });
}

std::optional<Layout> linear_layout(const IntExpr& address, const Shape& variables,
                                    const Shape& sizes) {
  const IntExpr simple = recombined(address);
  Layout result{sizes, {}, simple};
  for (const IntExpr& variable : variables) {
    const auto stride = variable == 0 ? IntExpr(0) : simple.stride_along(variable);
    if (!stride || !stride->variables().empty()) return std::nullopt;
    result.strides.push_back(*stride);
    result.offset += -variable * *stride;
  }
  return result;
}

void check_sizes(const Shape& sizes) {
  count_elements(mapped(
      sizes, [](const IntExpr& size) { return size.is_constant() ? size.constant_term() : 1; }));
}

Layout elementwise_layout(const std::vector<Layout>& operands) {
  const Shape& sizes = operands.front().sizes;
  if (all_of(operands, [](const Layout& operand) { return operand.is_row_major(); })) {
    return Layout::row_major(sizes);
  }

  // An insertion sort, innermost first, that passes over the pairs on which no operand has a view.
  Dims order = ascending(std::ssize(sizes));
  std::reverse(order.begin(), order.end());
  for (size_t next = 1; next < order.size(); ++next) {
    size_t place = next;
    for (size_t earlier = next; earlier-- > 0;) {
      const int verdict = nesting(operands, order[earlier], order[place]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[earlier], order[std::exchange(place, earlier)]);
    }
  }
  std::reverse(order.begin(), order.end());
  return Layout::dense(sizes, order);
}

}  // namespace fuseline
