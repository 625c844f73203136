#include "ir/literal_parser.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

/// An element of a tensor, where `-0` is a float's negative zero.
std::optional<Scalar> parse_element(Scanner& scanner) {
  const bool negative = scanner.peek() == '-';
  const std::optional<Scalar> value = scanner.number();
  const bool is_zero = value && is_integer(value->dtype()) && value->integer() == 0;
  return negative && is_zero ? Scalar(-0.0) : value;
}

/// Declared strides are not binding, so those that would lose elements, or take much memory for a
/// few, are passed over.
Tensor laid_out(const Tensor& tensor, const TensorType& type) {
  constexpr int64_t kMostStride = 1 << 16;
  const auto is_modest = [](const std::optional<IntExpr>& stride) {
    return stride && stride->is_constant() && stride->constant_term() >= 0 &&
           stride->constant_term() <= kMostStride;
  };
  if (!type.strides || !all_of(*type.strides, is_modest)) return tensor;
  Tensor result = with_declared_strides(tensor, type);
  const bool is_whole =
      std::ranges::equal(result.values(), tensor.values(), &Scalar::has_same_bits);
  return is_whole ? result : tensor;
}

/// PyTorch lists the elements, in slices headed `(1,.,.) =`, each perhaps after a factor, as in
/// `0.01 *`, and ends with `[ CPUFloatType{2,3} ]`. A tensor without dimensions is `{2}`.
std::optional<Datum> parse_tensor_literal(Scanner& scanner, const TensorType& type) {
  if (scanner.accept("{")) {
    const std::optional<Scalar> value = parse_element(scanner);
    if (!value || !scanner.accept("}")) return std::nullopt;
    DType natural = is_floating(value->dtype()) ? DType::kFloat32 : DType::kInt64;
    if (is_complex(value->dtype())) natural = DType::kComplex64;
    return Tensor::from(type.dtype().value_or(natural), {}, {*value});
  }

  std::vector<Scalar> values;
  std::optional<double> factor;
  while (!scanner.accept("[")) {
    if (scanner.accept("(")) {
      scanner.balanced(")");
      if (!scanner.accept(")") || !scanner.accept("=")) return std::nullopt;
      factor.reset();
      continue;
    }
    const std::optional<Scalar> value = parse_element(scanner);
    if (!value) return std::nullopt;
    if (scanner.accept("*")) {
      factor = value->real();
    } else {
      values.push_back(factor ? Scalar(value->real() * *factor) : *value);
    }
  }

  std::optional<DType> dtype;
  for (const DTypeInfo& entry : kDTypes) {
    if (scanner.accept(fmt::format("CPU{}Type{{", entry.ir_name))) dtype = entry.dtype;
  }
  if (!dtype) return std::nullopt;
  const size_t start = scanner.position();
  Dims sizes;
  scanner.sequence("}", [&] {
    const std::optional<Scalar> size = scanner.number();
    if (!size) scanner.fail_expecting("a size");
    sizes.push_back(size->integer());
  });
  scanner.expect("]");
  if (count_elements(sizes) != std::ssize(values)) {
    scanner.fail_at(start, fmt::format("{} values do not fill these sizes", values.size()));
  }
  return laid_out(Tensor::from(*dtype, sizes, values), type);
}

std::optional<Datum> parse_items(Scanner& scanner, const Type& type, std::string_view close) {
  std::vector<Datum> items;
  while (!scanner.accept(close)) {
    const size_t index = type.is(Kind::kList) ? 0 : items.size();
    const Type element = index < type.elements().size() ? type.elements()[index] : Type();
    std::optional<Datum> item = parse_literal(scanner, element);
    if (!item || (!scanner.accept(",") && scanner.peek() != close[0])) return std::nullopt;
    items.push_back(*std::move(item));
  }
  return close == "]" ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
}

std::optional<Datum> parse_entries(Scanner& scanner, const Type& type) {
  Dict dict;
  while (!scanner.accept("}")) {
    const std::optional<Datum> key = parse_literal(scanner, type.elements()[0]);
    if (!key || !scanner.accept(":")) return std::nullopt;
    const std::optional<Datum> value = parse_literal(scanner, type.elements()[1]);
    if (!value || (!scanner.accept(",") && scanner.peek() != '}')) return std::nullopt;
    dict.items.emplace_back(Tuple{{*key, *value}});
  }
  return dict;
}

}  // namespace

std::optional<Datum> parse_literal(Scanner& scanner, const Type& type) {
  const Scanner::Nested nested(scanner);
  if (scanner.accept("None")) return Datum();
  if (type.is(Kind::kOptional)) return parse_literal(scanner, type.element());
  if (type.is(Kind::kDict) && scanner.accept("{")) return parse_entries(scanner, type);
  if (type.is(Kind::kTensor) || scanner.peek() == '{') {
    return parse_tensor_literal(scanner, type.details());
  }
  if (scanner.accept("True")) return true;
  if (scanner.accept("False")) return false;
  if (scanner.accept("[")) return parse_items(scanner, type, "]");
  if (scanner.accept("(")) return parse_items(scanner, type, ")");

  if (scanner.accept("annotate(")) {
    scanner.balanced(",");
    scanner.expect(",");
    std::optional<Datum> value = parse_literal(scanner, type);
    return scanner.accept(")") ? value : std::nullopt;
  }
  if (scanner.peek() == '"' || scanner.peek() == '\'') {
    std::string text = scanner.string();
    return type.is(Kind::kDevice) ? Datum(Device{std::move(text)}) : Datum(std::move(text));
  }

  const std::optional<Scalar> number =
      type.is(Kind::kFloat) ? parse_element(scanner) : scanner.number();
  if (!number) return std::nullopt;
  if (is_complex(number->dtype())) return Complex(number->real(), number->imag());
  if (type.is(Kind::kFloat) || is_floating(number->dtype())) return number->real();
  return type.is(Kind::kBool) ? Datum(number->integer() != 0) : Datum(number->integer());
}

}  // namespace fuseline
