#include "formats/onnx/notation.h"

namespace fuseline::onnx {
namespace {

bool is_number(const Term& x) { return x.kind == Term::Kind::kPlain; }

Term number_of(const Scalar& element) {
  return is_floating(element.dtype()) ? Term(element.real()) : Term(element.integer());
}

}  // namespace

Term operator+(const Term& a, const Term& b) {
  if (is_number(a) && is_number(b) && (a.is(0) || b.is(0))) return a.is(0) ? b : a;
  return is_number(a) && !is_number(b) ? aten("add", b, a) : aten("add", a, b);
}

Term operator-(const Term& a, const Term& b) {
  if (is_number(a) && b.is(0)) return a;
  return is_number(a) && !is_number(b) ? aten("rsub", b, a) : aten("sub", a, b);
}

Term operator*(const Term& a, const Term& b) {
  if (is_number(a) && is_number(b) && (a.is(0) || b.is(0))) return 0;
  if (a.is(1) || b.is(1)) return a.is(1) ? b : a;
  return is_number(a) && !is_number(b) ? aten("mul", b, a) : aten("mul", a, b);
}

Term operator/(const Term& a, const Term& b) { return aten("div", a, b); }

Term product(const Terms& numbers) {
  Term result = 1;
  for (const Term& number : numbers) result = result * number;
  return result;
}

Term holds(std::string_view comparison, const Term& a, const Term& b) {
  return aten("Int", aten(comparison, a, b));
}

Term choose(const Term& condition, const std::function<Term()>& when_true,
            const std::function<Term()>& when_false) {
  return NodeEmitter::current().branch(
      condition, [&] { return Terms{when_true()}; }, [&] { return Terms{when_false()}; })[0];
}

void check(const Term& condition, const std::string& message) {
  if (!condition.is(1)) with_effect("_assert_scalar", condition, message);
}

Term size(const Term& x, const Term& axis) {
  const std::optional<int64_t> place = axis.integer();
  const std::optional<int64_t> known =
      place && x.facts.sizes ? (*x.facts.sizes)[x.wrap(*place)] : std::nullopt;
  return known ? *known : aten("size", x, axis);
}

Terms sizes_of(const Term& x, int64_t first, int64_t end) {
  return mapped(count_from(first, std::min(end, x.rank())),
                [&](int64_t axis) { return size(x, axis); });
}

Dims count_from(int64_t first, int64_t end) {
  Dims numbers;
  for (int64_t number = first; number < end; ++number) numbers.push_back(number);
  return numbers;
}

Terms joined(Terms first, const Terms& second) {
  append(first, second);
  return first;
}

Terms integers_in(const Term& x) {
  if (x.kind == Term::Kind::kSizes) return x.items;
  const std::optional<Dims> sizes = x.facts.fixed_sizes();
  if (!sizes || !x.is_tensor()) {
    fail<Unsupported>(
        "the length of an operand that holds sizes or axes does not follow from the model");
  }
  const int64_t count = count_elements(*sizes);
  require(count <= kMostFoldedElements, "it has a list of {} sizes or axes", count);
  if (const Tensor* tensor = x.tensor())
    return mapped(tensor->values(), [](const Scalar& item) { return Term(item.integer()); });
  const Term flat = reshape(x, {count});
  return mapped(count_from(0, count),
                [&](int64_t index) { return aten("Int", select(flat, 0, index)); });
}

Term integer_in(const Term& x) {
  return x.kind == Term::Kind::kSizes && x.items.size() == 1 ? x.items[0] : aten("Int", x);
}

Term number_in(const Term& x) { return is_floating(x.dtype()) ? aten("Float", x) : integer_in(x); }

Term as_literal(const Term& x) {
  return x.tensor() && x.rank() == 0 ? number_of(x.tensor()->at(0)) : x;
}

Term cast(const Term& x, DType dtype) {
  if (x.facts.dtype == dtype) return x;
  return aten("to", x, dtype).knowing({dtype, x.facts.sizes});
}

Term full(const Term& sizes, const Term& fill, DType dtype) {
  const Term result = aten("full", sizes, fill, dtype).knowing({dtype});
  if (sizes.kind != Term::Kind::kList) return result;
  return result.knowing(dtype, std::ssize(sizes.items));
}

Term arange(const Term& first, const Term& end, const Term& step, DType dtype) {
  // With fewer operands, another overload would take the ints for its options.
  return aten("arange", first, end, step, dtype, Term(), Term(), Term()).knowing(dtype, 1);
}

Term reshape(const Term& x, const Terms& sizes) {
  const auto known = [](const Term& size) {
    return size.integer() >= 0 ? size.integer() : std::nullopt;
  };
  return aten("reshape", x, sizes)
      .knowing(x.facts.dtype, std::ssize(sizes))
      .knowing({x.facts.dtype, mapped(sizes, known)});
}

Term select(const Term& x, int64_t axis, const Term& index) {
  Facts facts = x.facts;
  if (facts.sizes) facts.sizes->erase(facts.sizes->begin() + x.wrap(axis));
  return aten("select", x, axis, index).knowing(facts);
}

Term slice(const Term& x, const Term& axis, const Term& start, const Term& end) {
  return aten("slice", x, axis, start, end).knowing(x.facts.without_sizes());
}

Term take(const Term& x, int64_t axis, const Term& indices) {
  Terms operands(axis < 0 || x.facts.sizes ? x.wrap(axis) : std::min<int64_t>(axis, kMaxRank));
  operands.push_back(indices);
  return aten("index", x, operands).knowing({x.facts.dtype});
}

Term pad(const Term& x, const Terms& before, const Terms& after, const Term& fill) {
  Terms amounts;
  for (size_t axis = before.size(); axis-- > 0;) append(amounts, Terms{before[axis], after[axis]});
  if (all_of(amounts, [](const Term& amount) { return amount.is(0); })) return x;
  return aten("constant_pad_nd", x, amounts, fill).knowing(x.facts.without_sizes());
}

Term along(const Term& vector, const Term& x, int64_t axis) {
  Terms sizes(x.rank() - x.wrap(axis), 1);
  sizes[0] = size(vector, 0);
  return reshape(vector, sizes);
}

Term sequence_of(const Terms& tensors) {
  NodeEmitter& emitter = NodeEmitter::current();
  const auto values = mapped(tensors, [&](const Term& x) { return emitter.value_of(x); });
  Facts facts = tensors.empty() ? Facts() : tensors[0].facts.without_sizes();
  for (const Term& tensor : tensors) facts = facts.shared_with(tensor.facts);
  return Term::of(
      emitter.builder.insert(kListConstruct, values, {Type::list(Type::tensor())})->output(),
      facts);
}

}  // namespace fuseline::onnx
