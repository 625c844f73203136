// The operators that make a tensor from attributes and sizes.

#include "formats/onnx/tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

template <class Number>
Tensor vector_of(DType dtype, const std::vector<Number>& numbers) {
  return Tensor::from(dtype, {std::ssize(numbers)}, {numbers.begin(), numbers.end()});
}

Term constant(Operation& op) {
  using enum DType;
  if (op.has("value")) return op.tensor("value");
  if (op.has("value_int")) return Tensor::from(kInt64, {}, {op.integer("value_int")});
  if (op.has("value_float")) return Tensor::from(kFloat32, {}, {op.real("value_float", 0)});
  if (op.has("value_ints")) return vector_of(kInt64, op.integers("value_ints"));
  if (op.has("value_floats")) return vector_of(kFloat32, op.reals("value_floats"));
  op.require_all_used();
  fail("it has no value");
}

Term constant_of_shape(Operation& op) {
  const Term fill = op.has("value") ? op.tensor("value") : Tensor::from(DType::kFloat32, {}, {0});
  require(fill.tensor()->numel() == 1, "its value must have one element");
  return full(integers_in(op.input(0)), number_in(fill), fill.dtype());
}

Term range(Operation& op) {
  op.ignore("stash_type");
  const DType dtype = op.input(0).dtype();
  const auto number = [&](size_t index) { return number_in(op.input(index)); };
  if (!is_floating(dtype) && number(2).integer())
    return arange(number(0), number(1), number(2), dtype);

  // ONNX counts the elements in the operands' own precision.
  const Term span = cast(op.input(1) - op.input(0), is_floating(dtype) ? dtype : DType::kFloat64);
  const Term count = most(integer_in(aten("ceil", span / op.input(2))), 0);
  return cast(arange(0, count), dtype) * op.input(2) + op.input(0);
}

DType dtype_or(Operation& op, DType otherwise) {
  return op.has("dtype") ? dtype_of_code(op.integer("dtype")) : otherwise;
}

Term eye_like(Operation& op) {
  const Term x = op.input(0);
  const Term rows = aten("unsqueeze", arange(0, size(x, 0)), 1);
  return cast(aten("eq", rows + op.integer("k", 0), arange(0, size(x, 1))),
              dtype_or(op, x.dtype()));
}

/// A `seed` is refused, since it promises the numbers of a generator that ONNX does not define.
Term draw(Operation& op, std::string_view name) {
  const Term like = op.optional_input(0);
  const DType dtype = dtype_or(op, like.is_none() ? DType::kFloat32 : like.dtype());
  const Terms sizes = like.is_none() ? Term(op.integers("shape")).items : sizes_of(like);
  return with_effect(name, sizes, dtype).knowing(dtype, std::ssize(sizes));
}

}  // namespace

void add_constants(Translations& table) {
  table.add("Constant", constant);
  table.add("ConstantOfShape", constant_of_shape);
  table.add("Range", range, Translations::kWidens);
  table.add("EyeLike", eye_like);
  table.add("RandomNormal RandomNormalLike", [](Operation& op) {
    return draw(op, "randn") * op.real("scale", 1) + op.real("mean", 0);
  });
  table.add("RandomUniform RandomUniformLike", [](Operation& op) {
    const double low = op.real("low", 0);
    return draw(op, "rand") * (op.real("high", 1) - low) + low;
  });
}

}  // namespace fuseline::onnx
