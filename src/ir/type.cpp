#include "fuseline/ir/type.h"

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline {

struct Type::Parts {
  TensorType details;
  std::string name;
  std::vector<Type> elements;
};

namespace {

std::optional<Shape> complete(const std::optional<PartialShape>& shape) {
  if (!shape || contains(*shape, std::nullopt)) return std::nullopt;
  return mapped(*shape, [](const std::optional<IntExpr>& size) { return *size; });
}

std::string shape_text(const PartialShape& shape) {
  return join(shape, [](const std::optional<IntExpr>& size) { return size ? size->str() : "*"; });
}

std::string tensor_type_text(const TensorType& type) {
  std::vector<std::string> fields;
  if (type.sizes && !type.sizes->empty()) {
    fields.push_back(shape_text(*type.sizes));
    if (type.strides) fields.push_back("strides=[" + shape_text(*type.strides) + "]");
  }
  if (type.requires_grad)
    fields.push_back(*type.requires_grad ? "requires_grad=1" : "requires_grad=0");
  if (!type.device.empty()) fields.push_back("device=" + type.device);

  const bool ranked = type.sizes && !type.dtype_name.empty();
  const std::string name = ranked ? type.dtype_name : type.dtype_name + "Tensor";
  return fields.empty() && !ranked ? name : name + "(" + join(fields, std::identity()) + ")";
}

}  // namespace

std::optional<Layout> TensorType::layout() const {
  const std::optional<Shape> known_sizes = complete(sizes);
  if (!known_sizes) return std::nullopt;
  const std::optional<Shape> known_strides = complete(strides);
  return known_strides ? Layout{*known_sizes, *known_strides, 0} : Layout::row_major(*known_sizes);
}

Tensor with_declared_strides(const Tensor& tensor, const TensorType& type) {
  const std::optional<Layout> layout = type.layout();
  const Layout present = Layout::of(tensor);
  if (!layout || layout->sizes != present.sizes || *layout == present) return tensor;
  Tensor result = Tensor::empty(tensor.dtype(), tensor.sizes(), pin(layout->strides));
  result.assign(tensor);
  return result;
}

Type::Type(Kind kind, Parts parts)
    : kind_(kind), parts_(std::make_shared<Parts>(std::move(parts))) {}

Type Type::tensor(TensorType details) {
  if (details == TensorType{}) return Kind::kTensor;
  if (details.sizes && details.sizes->empty()) details.strides.reset();
  return {Kind::kTensor, {.details = std::move(details)}};
}

Type Type::tensor(DType dtype, const Layout& layout) {
  return tensor({.dtype_name = std::string(info(dtype).ir_name),
                 .sizes = PartialShape(layout.sizes.begin(), layout.sizes.end()),
                 .strides = PartialShape(layout.strides.begin(), layout.strides.end()),
                 .device = "cpu"});
}

Type Type::list(Type element) { return {Kind::kList, {.elements = {std::move(element)}}}; }
Type Type::optional(Type element) { return {Kind::kOptional, {.elements = {std::move(element)}}}; }

Type Type::tuple(std::vector<Type> elements) {
  return {Kind::kTuple, {.elements = std::move(elements)}};
}

Type Type::dict(Type key, Type value) {
  return {Kind::kDict, {.name = "Dict", .elements = {std::move(key), std::move(value)}}};
}

Type Type::other(std::string name, std::vector<Type> elements) {
  return {Kind::kOther, {.name = std::move(name), .elements = std::move(elements)}};
}

Type Type::of(const Datum& datum) {
  if (datum.is<bool>()) return Kind::kBool;
  if (datum.is<int64_t>()) return Kind::kInt;
  if (datum.is<double>()) return Kind::kFloat;
  if (datum.is<Complex>()) return Kind::kComplex;
  if (datum.is<std::string>()) return Kind::kString;
  if (datum.is<Device>()) return Kind::kDevice;
  if (datum.is<Tensor>()) return tensor(datum.as<Tensor>().dtype(), Layout::of(datum.as<Tensor>()));
  if (datum.is<Opaque>()) return opaque();
  if (datum.is<Tuple>()) return tuple(mapped(*datum.items(), of));
  if (datum.is<Dict>()) {
    const auto column = [&](size_t index) {
      return of(List{mapped(*datum.items(),
                            [&](const Datum& pair) { return pair.items()->at(index); })})
          .element();
    };
    return dict(column(0), column(1));
  }
  if (!datum.is<List>()) return Kind::kNone;

  Type element;
  bool has_none = false;
  for (const Datum& item : *datum.items()) {
    has_none |= item.is<None>();
    if (!item.is<None>() && element.is(Kind::kUntyped)) element = of(item).erased();
  }
  return list(has_none ? optional(element) : element);
}

const Type::Parts& Type::parts() const {
  static const Parts none;
  return parts_ ? *parts_ : none;
}

const TensorType& Type::details() const { return parts().details; }
const std::vector<Type>& Type::elements() const { return parts().elements; }

bool Type::holds_tensor() const {
  return is(Kind::kTensor) || is(Kind::kUntyped) ||
         any_of(elements(), [](const Type& part) { return part.holds_tensor(); });
}

bool Type::admits(const Type& other) const {
  const auto is_open = [](const Type& type) {
    return type.is(Kind::kUntyped) || type.is(Kind::kOther);
  };
  const auto is_number = [](const Type& type) {
    return type.kind_ >= Kind::kInt && type.kind_ <= Kind::kScalar;
  };
  if (is_open(*this) || is_open(other)) return true;
  if (other.is(Kind::kOptional)) return is(Kind::kNone) || admits(other.element());
  if (is(Kind::kOptional)) return other.is(Kind::kNone) || element().admits(other);
  if (is(Kind::kScalar) || other.is(Kind::kScalar)) return is_number(*this) && is_number(other);
  return kind_ == other.kind_ &&
         std::equal(elements().begin(), elements().end(), other.elements().begin(),
                    other.elements().end(),
                    [](const Type& a, const Type& b) { return a.admits(b); });
}

Type Type::erased() const {
  if (elements().empty()) return is(Kind::kTensor) ? Type(kind_) : *this;
  return {kind_, {.name = parts().name, .elements = mapped(elements(), [](const Type& part) {
                                          return part.erased();
                                        })}};
}

std::string Type::str() const {
  for (const auto& [kind, name] : kSimpleTypes) {
    if (kind == kind_) return std::string(name);
  }
  const std::string inner = join(elements(), [](const Type& part) { return part.str(); });
  switch (kind_) {
    case Kind::kTensor: return tensor_type_text(details());
    case Kind::kList: return inner + "[]";
    case Kind::kOptional: return inner + "?";
    case Kind::kTuple: return "(" + inner + ")";
    default: return inner.empty() ? parts().name : parts().name + "(" + inner + ")";
  }
}

bool Type::operator==(const Type& other) const {
  if (kind_ != other.kind_) return false;
  return parts_ == other.parts_ ||
         (details() == other.details() && parts().name == other.parts().name &&
          elements() == other.elements());
}

}  // namespace fuseline
