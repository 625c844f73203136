// The operators that cut a tensor or pad it.

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

/// ATen has no negative steps. The element `i` of a flipped tensor is the element `-1 - i`.
Term stepped_slice(const Term& x, const Term& axis, const Term& start, const Term& end,
                   const Term& step) {
  const auto forward = [&] { return aten("slice", x, axis, start, end, step); };
  const auto backward = [&] {
    const Term first = least(-1 - start, size(x, axis) - 1);
    return aten("slice", aten("flip", x, Terms{axis}), axis, first, -1 - end,
                0 - most(step, -INT64_MAX));
  };
  return choose(aten("gt", step, 0), forward, backward).knowing(x.facts.without_sizes());
}

Term slice_as_given(Operation& op) {
  Term x = op.input(0);
  const Terms starts = op.integers_or_input("starts", 1).value_or(Terms());
  const Terms ends = op.integers_or_input("ends", 2).value_or(Terms());
  const Terms axes =
      op.integers_or_input("axes", 3).value_or(Term(count_from(0, std::ssize(starts))).items);
  const Terms steps = op.integers_or_input("steps", 4).value_or(Terms(starts.size(), 1));
  require(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "its starts, ends, axes and steps differ in number");
  for (size_t index = 0; index < starts.size(); ++index)
    x = stepped_slice(x, axes[index], starts[index], ends[index], steps[index]);
  return x;
}

Term split(Operation& op) {
  const Term x = op.input(0);
  const int64_t axis = op.integer("axis", 0);
  const auto count = static_cast<int64_t>(op.count_outputs());
  const std::optional<Terms> given = op.integers_or_input("split", 1);
  require(count > 0 && op.integer("num_outputs", count) == count &&
              (!given || std::ssize(*given) == count),
          "it needs an output for each part");

  Terms parts;
  Term start = 0;
  for (const Term& length : given ? *given : Terms(count, ceildiv(size(x, axis), count))) {
    const Term end = start + length;
    parts.push_back(slice(x, axis, start, end));
    start = end;
  }
  if (given)
    check(aten("eq", start, size(x, axis)), "the parts of a split do not make up the whole");
  return parts;
}

enum PadMode : uint8_t { kFill, kReflect, kEdge, kWrap };

/// Pads one axis with elements of `x` itself. A negative amount crops first.
Term pad_by_copies(Term x, int64_t axis, const Term& before, const Term& after, int64_t mode) {
  if (before.is(0) && after.is(0)) return x;
  x = slice(x, axis, most(0 - before, 0), size(x, axis) + least(after, 0));
  const Term length = size(x, axis);
  const Term places = arange(0 - most(before, 0), length + most(after, 0));
  if (mode == kEdge) return take(x, axis, aten("clamp", places, 0, length - 1));
  if (mode == kWrap) return take(x, axis, aten("remainder", places, length));
  const Term period = most(2 * (length - 1), 1);
  const Term phase = aten("remainder", places, period);
  return take(x, axis, aten("minimum", phase, period - phase));
}

Term pad_as_given(Operation& op) {
  Term x = op.input(0);
  const int64_t mode = op.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Terms amounts = op.integers_or_input("pads", 1).value_or(Terms());
  const Term value = op.optional_input(2);
  const Term fill = value.is_none() ? op.real("value", 0) : number_in(value);
  const std::optional<Terms> axes = op.integers_or_input("axes", 3);
  const size_t count = amounts.size() / 2;
  require(amounts.size() == 2 * (axes ? axes->size() : count), "it needs two pads for each axis");

  Terms before(amounts.begin(), amounts.begin() + count);
  Terms after(amounts.begin() + count, amounts.end());
  if (axes) {
    before = after = Terms(x.rank(), 0);
    for (size_t index = 0; index < count; ++index) {
      const Term place = (*axes)[index] + holds("lt", (*axes)[index], 0) * x.rank();
      for (int64_t axis = 0; axis < x.rank(); ++axis) {
        const Term is_here = holds("eq", place, axis);
        before[axis] = before[axis] + is_here * amounts[index];
        after[axis] = after[axis] + is_here * amounts[count + index];
      }
    }
  }
  if (mode == kFill) {
    // One end may cut off what the other has added, so all that is added comes first.
    const auto added = [](const Term& amount) { return most(amount, 0); };
    const auto cut = [](const Term& amount) { return least(amount, 0); };
    x = pad(x, mapped(before, added), mapped(after, added), fill);
    return pad(x, mapped(before, cut), mapped(after, cut), fill);
  }
  for (int64_t axis = 0; axis < std::ssize(before); ++axis)
    x = pad_by_copies(x, axis, before[axis], after[axis], mode);
  return x;
}

Term center_crop_or_pad(Operation& op) {
  const Term x = op.input(0);
  const Terms sizes = integers_in(op.input(1));
  const Dims axes = op.integers("axes", count_from(0, x.rank()));
  require(axes.size() == sizes.size(), "it needs a size for each axis");
  Terms before(x.rank(), 0);
  Terms after = before;
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t axis = x.wrap(axes[index]);
    const Term growth = sizes[index] - size(x, axis);
    before[axis] = floordiv(most(growth, 0), 2) - floordiv(most(0 - growth, 0), 2);
    after[axis] = growth - before[axis];
  }
  return pad(x, before, after, 0);
}

Term triangle(Operation& op) {
  const Term diagonal = op.optional_input(1);
  return aten(op.flag("upper", true) ? "triu" : "tril", op.input(0),
              diagonal.is_none() ? 0 : integer_in(diagonal));
}

}  // namespace

void add_slices(Translations& table) {
  table.add("Slice", slice_as_given);
  table.add("Split", split);
  table.add("Pad", pad_as_given, Translations::kKeepsType);
  table.add("CenterCropPad", center_crop_or_pad);
  table.add("Trilu", triangle, Translations::kKeepsType);
}

}  // namespace fuseline::onnx
