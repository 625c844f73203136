// Convolutions of floats, and their transposes.

#include "formats/onnx/operators/windows.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

Term convolution(Operation& op) {
  const Term x = op.input(0);
  const Term weights = op.input(1);
  return Window::of_weights(op, x, weights)
      .convolve(x, weights, op.optional_input(2), op.integer("group", 1));
}

Term transposed_convolution(Operation& op) {
  const Term x = op.input(0);
  const Term weights = op.input(1);
  const Term bias = op.optional_input(2);
  Window window = Window::of_weights(op, x, weights);
  const size_t count = window.taps.size();
  const Dims extra = op.integers("output_padding", Dims(count));
  const Dims wanted = op.integers("output_shape");
  require(extra.size() == count && (wanted.empty() || wanted.size() == count),
          "it needs an output_padding and an output_shape for each axis of its kernel");

  // The padding is what is cut from the whole result. A larger result grows at its end.
  for (size_t axis = 0; axis < count; ++axis) {
    if (wanted.empty() && window.padding < Window::Padding::kSameUpper) continue;
    const Term length = size(x, static_cast<int64_t>(axis) + 2);
    const Term overhang = window.span(axis) + extra[axis] - window.strides[axis];
    const Term total =
        wanted.empty() ? overhang : length * window.strides[axis] + overhang - wanted[axis];
    window.share_padding(axis, most(total, 0));
    window.after[axis] = total - window.before[axis];
  }

  const auto convolve = [&](const Terms& padding, const Term& shift) {
    return aten("convolution", x, weights, shift, window.strides, padding, window.dilations, true,
                extra, op.integer("group", 1))
        .knowing(x.dtype(), weights.rank());
  };
  if (window.is_even()) return convolve(window.before, bias);
  const auto negated = [](const Term& amount) { return 0 - amount; };
  const Term result = pad(convolve(Terms(count, 0), Term()), mapped(window.before, negated),
                          mapped(window.after, negated), 0);
  return bias.is_none() ? result : result + along(bias, result, 1);
}

Term columns_to_image(Operation& op) {
  const Term x = op.input(0);
  const Terms sizes = integers_in(op.input(1));
  const Window window(op, x, integers_in(op.input(2)));
  require<Unsupported>(sizes.size() == 2 && window.taps.size() == 2,
                       "its image must have two axes");
  const auto padded = [&](size_t axis) {
    return sizes[axis] + window.before[axis] + window.after[axis];
  };
  Term image = aten("col2im", x, Terms{padded(0), padded(1)}, window.taps, window.dilations,
                    Dims{0, 0}, window.strides)
                   .knowing(x.dtype(), 4);
  for (const int axis : {0, 1})
    image = slice(image, axis + 2, window.before[axis], window.before[axis] + sizes[axis]);
  return image;
}

}  // namespace

void add_convolutions(Translations& table) {
  table.add("Conv", convolution);
  table.add("ConvTranspose", transposed_convolution);
  table.add("Col2Im", columns_to_image);
}

}  // namespace fuseline::onnx
