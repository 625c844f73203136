// The operators that ask for a tensor's sizes, or give its elements other ones.

#include "formats/onnx/size_tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

Term shape(Operation& op) {
  const Term x = op.input(0);
  const int64_t start = op.integer("start", 0);
  const int64_t end = op.integer("end", kMaxRank);
  if (!x.facts.sizes) {
    const Term all = aten("tensor", aten("size", x), DType::kInt64).knowing(DType::kInt64, 1);
    return slice(all, 0, start, end);
  }
  const auto place = [&](int64_t axis) {
    return axis < 0 ? std::max<int64_t>(axis + x.rank(), 0) : axis;
  };
  const Terms sizes = sizes_of(x, place(start), place(end));
  return tensor_of_sizes(DType::kInt64, {std::ssize(sizes)}, sizes);
}

Term reshape_as_given(Operation& op) {
  const Term x = op.input(0);
  Terms sizes = integers_in(op.input(1));
  if (op.flag("allowzero")) return reshape(x, sizes);

  // A 0 stands for the input's size at that place.
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    Term& wanted = sizes[axis];
    if (wanted.is(0)) {
      wanted = size(x, axis);
    } else if (!wanted.integer() && x.facts.sizes && axis < x.rank()) {
      wanted = wanted + holds("eq", wanted, 0) * size(x, axis);
    }
  }
  return reshape(x, sizes);
}

Term flatten(Operation& op) {
  const Term x = op.input(0);
  const int64_t given = op.integer("axis", 1);
  const int64_t axis = given == x.rank() ? given : x.wrap(given);
  return reshape(x, {product(sizes_of(x, 0, axis)), product(sizes_of(x, axis))});
}

Term squeeze(Operation& op) {
  const Term x = op.input(0);
  const Terms axes = op.integers_or_input("axes", 1).value_or(Terms());
  if (axes.empty()) {
    Term squeezed = aten("squeeze", x);
    if (!x.facts.fixed_sizes()) squeezed.facts.sizes.reset();
    return squeezed;
  }
  for (const Term& axis : axes) check(aten("eq", size(x, axis), 1), "a size to squeeze is not 1");
  Term squeezed = aten("squeeze", x, axes).knowing({x.facts.dtype});
  if (squeezed.facts.fixed_sizes() || !x.facts.sizes) return squeezed;
  squeezed.facts.sizes.reset();
  return squeezed.knowing(x.dtype(), x.rank() - std::ssize(axes));
}

Term unsqueeze_once(const Term& x, const Term& axis) {
  Facts facts = x.facts;
  const std::optional<int64_t> place = axis.integer();
  if (facts.sizes && place) {
    facts.sizes->insert(facts.sizes->begin() + x.wrap(*place, 1), 1);
  } else if (facts.sizes) {
    facts.sizes = Facts::Sizes(facts.sizes->size() + 1);
  }
  return aten("unsqueeze", x, axis).knowing(facts);
}

Term unsqueeze(Operation& op) {
  Term x = op.input(0);
  Terms axes = op.integers_or_input("axes", 1).value_or(Terms());
  if (axes.size() == 1) return unsqueeze_once(x, axes[0]);

  // The axes are places in the result, so each moves forward by those before it that come later.
  require(axes.size() <= kMaxRank, "it has {} axes", axes.size());
  const int64_t rank = x.rank() + std::ssize(axes);
  for (Term& axis : axes) axis = axis + holds("lt", axis, 0) * rank;
  for (size_t index = 0; index < axes.size(); ++index) {
    Term place = axes[index];
    for (size_t later = index + 1; later < axes.size(); ++later)
      place = place - holds("lt", axes[later], axes[index]);
    x = unsqueeze_once(x, place);
  }
  return x;
}

Term transpose(Operation& op) {
  const Term x = op.input(0);
  Dims order = op.has("perm") ? op.integers("perm") : count_from(0, x.rank());
  if (!op.has("perm")) std::ranges::reverse(order);
  const auto size_at = [&](int64_t axis) {
    return x.facts.sizes ? (*x.facts.sizes)[x.wrap(axis)] : std::nullopt;
  };
  require(order.size() <= kMaxRank, "it has {} axes", order.size());
  return aten("permute", x, order).knowing({x.facts.dtype, mapped(order, size_at)});
}

Term concatenate(Operation& op) {
  const Terms parts = op.inputs();
  const int64_t axis = op.integer("axis");
  Term result = aten("cat", parts, axis);
  for (const Term& part : parts) result = result.knowing(part.facts.without_sizes());
  if (!result.facts.sizes) return result;

  int64_t length = 0;
  for (const Term& part : parts) {
    const std::optional<int64_t> own =
        part.facts.sizes ? (*part.facts.sizes)[part.wrap(axis)] : std::nullopt;
    if (!own || *own > kMaxElements - length) return result;
    length += *own;
  }
  (*result.facts.sizes)[result.wrap(axis)] = length;
  return result;
}

/// Unlike ATen's, it also broadcasts the sizes to the tensor's.
Term expand(Operation& op) {
  const Term x = op.input(0);
  const Terms wanted = integers_in(op.input(1));
  Term sizes = aten("broadcast_shapes", x.facts.sizes ? sizes_of(x) : aten("size", x), wanted);
  const Term result = aten("expand", x, sizes).knowing({x.facts.dtype});
  if (!x.facts.sizes) return result;
  return result.knowing(x.dtype(), std::max<int64_t>(x.rank(), std::ssize(wanted)));
}

Term depth_to_space(Operation& op) {
  const Term x = op.input(0);
  const Term block = op.integer("blocksize");
  if (op.choice("mode", {"DCR", "CRD"}) == 1) return aten("pixel_shuffle", x, block);
  const Term channels = floordiv(size(x, 1), block * block);
  const Term parts = reshape(x, {size(x, 0), block, block, channels, size(x, 2), size(x, 3)});
  return reshape(aten("permute", parts, Dims{0, 3, 4, 1, 5, 2}),
                 {size(x, 0), channels, size(x, 2) * block, size(x, 3) * block});
}

Term space_to_depth(Operation& op) {
  const Term x = op.input(0);
  const Term block = op.integer("blocksize");
  if (op.choice("mode", {"DCR", "CRD"}) == 1) return aten("pixel_unshuffle", x, block);
  const Term height = floordiv(size(x, 2), block);
  const Term width = floordiv(size(x, 3), block);
  const Term parts = reshape(x, {size(x, 0), size(x, 1), height, block, width, block});
  return reshape(aten("permute", parts, Dims{0, 3, 5, 1, 2, 4}),
                 {size(x, 0), size(x, 1) * block * block, height, width});
}

}  // namespace

void add_shapes(Translations& table) {
  table.add("Identity", [](Operation& op) { return op.input(0); });
  table.add("Shape", shape);
  table.add("Size", [](Operation& op) {
    const Term x = op.input(0);
    const Term count = x.facts.fixed_sizes() ? product(sizes_of(x)) : aten("numel", x);
    return tensor_of_sizes(DType::kInt64, {}, {count});
  });
  table.add("Reshape", reshape_as_given);
  table.add("Flatten", flatten);
  table.add("Squeeze", squeeze);
  table.add("Unsqueeze", unsqueeze);
  table.add("Transpose", transpose);
  table.add("Concat", concatenate);
  table.add("Expand", expand);
  table.add(
      "Tile", [](Operation& op) { return aten("repeat", op.input(0), integers_in(op.input(1))); },
      Translations::kKeepsType);
  table.add("DepthToSpace", depth_to_space, Translations::kKeepsType);
  table.add("SpaceToDepth", space_to_depth, Translations::kKeepsType);
}

}  // namespace fuseline::onnx
