#include "formats/onnx/operators/windows.h"

namespace fuseline::onnx {

Window::Window(Operation& op, const Term& x, Terms given)
    : taps(std::move(given)),
      strides(op.integers("strides", Dims(taps.size(), 1))),
      dilations(op.integers("dilations", Dims(taps.size(), 1))),
      padding(static_cast<Padding>(
          op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}))) {
  const size_t count = taps.size();
  const Dims pads = op.integers("pads", Dims(2 * count));
  const auto is_positive = [](int64_t number) { return number > 0; };
  require(count > 0 && count < kMaxRank && strides.size() == count && dilations.size() == count &&
              pads.size() == 2 * count && all_of(strides, is_positive) &&
              all_of(dilations, is_positive),
          "it needs a positive stride and dilation, and two pads, for each axis of its kernel");

  before = after = Terms(count, 0);
  for (size_t axis = 0; axis < count; ++axis) {
    if (padding == Padding::kGiven) {
      before[axis] = pads[axis];
      after[axis] = pads[count + axis];
    } else if (padding != Padding::kNone) {
      // The last window starts this far before the end of the input.
      const Term length = size(x, static_cast<int64_t>(axis) + 2);
      const Term rest = strides[axis] == 1 ? 1 : aten("remainder", length - 1, strides[axis]) + 1;
      share_padding(axis, most(span(axis) - rest, 0));
    }
  }
}

Window Window::of_weights(Operation& op, const Term& x, const Term& weights) {
  op.ignore("kernel_shape");
  return {op, x, sizes_of(weights, 2)};
}

void Window::share_padding(size_t axis, const Term& total) {
  const Term half = floordiv(total, 2);
  before[axis] = padding == Padding::kSameUpper ? half : total - half;
  after[axis] = total - before[axis];
}

bool Window::is_even() const {
  return std::ranges::equal(before, after, [](const Term& a, const Term& b) {
    return a.integer() >= 0 && a.integer() == b.integer();
  });
}

Term Window::convolve(const Term& x, const Term& weights, const Term& bias, int64_t groups) const {
  const Terms none(taps.size(), 0);
  const Term padded = is_even() ? x : pad(x, before, after, 0);
  return aten("convolution", padded, weights, bias, strides, is_even() ? before : none, dilations,
              false, none, groups)
      .knowing(x.dtype(), weights.rank());
}

}  // namespace fuseline::onnx
