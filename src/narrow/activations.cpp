#include "narrow/activations.h"

#include <cmath>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "ops/notation.h"

namespace fuseline::backend {
namespace {

using namespace ops;

/// A smaller magnitude counts as this one, whose reciprocal is still finite.
constexpr double kLeastMagnitude = 1e-35;

/// A float of this size has a unit of 1 in its last place, so adding to it rounds to an integer,
/// which then stands in the low bits.
constexpr double kIntegerPlace = 0x1.8p23;

int top_of(const Grid& grid) {
  if (grid.dtype == DType::kInt16) return Grid::kWordTop;
  return grid.takes_negatives ? 127 : 255;
}

int zero_of(const Grid& grid) {
  if (grid.dtype == DType::kInt16) return 0;
  return (grid.takes_negatives ? 128 : 0) - (grid.dtype == DType::kInt8 ? 128 : 0);
}

/// The largest magnitude along `dim`, or one that is not finite. The bits of magnitudes have their
/// order, with NaN last, and integers need no test for it.
Sym largest_along(const Sym& x, int64_t dim) {
  const Sym bits = bit_cast(abs(x), DType::kInt32);
  return bit_cast(reduce(ScalarOp::kLarger, bits, {dim}), DType::kFloat32);
}

/// `largest`, or NaN where `magnitude` is not finite.
Sym range_of(const Sym& largest, const Sym& magnitude) {
  return larger(kLeastMagnitude, largest) + magnitude * 0;
}

Sym quantize(const Sym& x, const Sym& range, const Grid& grid) {
  const Sym rounded = fma(x, top_of(grid) / range, x.like(kIntegerPlace + zero_of(grid)));
  return bit_cast(rounded, DType::kInt32).to(grid.dtype);
}

Dims spatial_dims(int64_t first, int64_t end) {
  Dims dims(end - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

bool lacks_negatives_within(const Value* value, int reach) {
  const Node& node = *root_of(value)->node();
  if (reach == 0 || !node.kind.starts_with("fl::") || is_write(node)) return false;
  const Primitive primitive = Primitive::of(node);
  const auto holds = [&](const Value* operand) {
    return lacks_negatives_within(operand, reach - 1);
  };

  using enum ScalarOp;
  switch (primitive.kind) {
    case Primitive::Kind::kLiteral:
      return primitive.literal.real() >= 0 || std::isinf(primitive.literal.real());
    case Primitive::Kind::kCat: return all_of(node.inputs(), holds);
    case Primitive::Kind::kReduce:
    case Primitive::Kind::kMap: break;
    default: return false;
  }
  // A literal of -inf passes the test above, but bounds nothing.
  const auto is_floor = [](const Value* operand) {
    const Node& maker = *root_of(operand)->node();
    return is_kind(maker, Primitive::Kind::kLiteral) && Primitive::of(maker).literal.real() >= 0;
  };
  const bool is_maximum = primitive.op == kLarger || primitive.op == kMaximum;
  if (is_maximum && any_of(node.inputs(), is_floor)) return true;
  const bool keeps_signs = is_maximum || primitive.op == kSmaller || primitive.op == kMinimum ||
                           primitive.op == kAdd ||
                           (primitive.op == kCast && is_floating(dtype_of(*node.inputs()[0])));
  return keeps_signs && all_of(node.inputs(), holds);
}

}  // namespace

bool lacks_negatives(const Value* value) {
  constexpr int kReach = 6;
  return lacks_negatives_within(value, kReach);
}

Sym rotate_blocks(const Sym& x, int size) {
  if (size == 1) return x;
  return x.tracer().emit({.kind = Primitive::Kind::kRotate, .size = size}, {x}, x.dtype(),
                         Layout::row_major(x.sizes()));
}

QuantizedActivations quantize_along(const Sym& x, int64_t dim, const Grid& grid) {
  const Sym largest = largest_along(x, dim);
  const Sym range = range_of(largest, largest);
  return {quantize(x, range, grid), zero_of(grid), top_of(grid), range};
}

QuantizedActivations quantize_images(const Sym& x, const Grid& grid) {
  const Sym by_pixel = largest_along(x, 1);
  const Sym finite = where(by_pixel < INFINITY, by_pixel, 0);
  const Sym largest = reduce(ScalarOp::kLarger, finite, spatial_dims(2, x.rank()));
  return {quantize(x, larger(kLeastMagnitude, largest), grid), zero_of(grid), top_of(grid),
          range_of(largest, by_pixel)};
}

// The scales in a window are equal, or NaN. So their maximum is the one that is needed. It is taken
// along one dimension at a time, since reductions that short are unrolled.
Sym scale_of_windows(const Sym& scale, Primitive::Window window, const Shape& weight_sizes) {
  Sym result = take_padding(scale, window, 0);
  const Shape sizes = window.result_sizes(result.sizes(), weight_sizes);
  for (int64_t dim = 2; dim < scale.rank(); ++dim) {
    Layout windows = result.layout();
    windows.sizes[dim] = sizes[dim];
    windows.sizes.push_back(weight_sizes[dim]);
    windows.strides.push_back(windows.strides[dim] * window.dilations[dim - 2]);
    windows.strides[dim] *= window.strides[dim - 2];
    result = result.view(windows);
    if (weight_sizes[dim] != 1) result = reduce(ScalarOp::kMaximum, result, {scale.rank()});
    result = result.drop({scale.rank()});
  }
  return result;
}

}  // namespace fuseline::backend
