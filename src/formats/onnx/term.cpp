#include "formats/onnx/term.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::onnx {

Facts Facts::without_sizes() const {
  return {dtype, sizes ? std::optional(Sizes(sizes->size())) : std::nullopt};
}

Facts Facts::shared_with(const Facts& other) const {
  Facts shared{dtype == other.dtype ? dtype : std::nullopt};
  if (!sizes || !other.sizes || sizes->size() != other.sizes->size()) return shared;
  Sizes common = *sizes;
  for (size_t dim = 0; dim < common.size(); ++dim) {
    if (common[dim] != (*other.sizes)[dim]) common[dim].reset();
  }
  shared.sizes = std::move(common);
  return shared;
}

std::optional<Dims> Facts::fixed_sizes() const {
  if (!sizes || contains(*sizes, std::nullopt)) return std::nullopt;
  return mapped(*sizes, [](std::optional<int64_t> size) { return size.value_or(0); });
}

Term::Term(const Tensor& tensor)
    : kind(Kind::kTensor),
      constant(tensor),
      facts{tensor.dtype(), Facts::Sizes(tensor.sizes().begin(), tensor.sizes().end())} {}

Term Term::of(const Datum& constant) {
  if (constant.is<Tensor>()) return constant.as<Tensor>();
  if (constant.items())
    return mapped(*constant.items(), [](const Datum& item) { return of(item); });
  Term plain;
  plain.constant = constant;
  return plain;
}

Term Term::of(Value* value, Facts facts) {
  const Type& type = value->type.is(Type::Kind::kOptional) ? value->type.element() : value->type;
  Term term;
  if (type.holds_tensor()) term.kind = type.is(Type::Kind::kList) ? Kind::kSequence : Kind::kTensor;
  term.value = value;
  term.constant.reset();
  term.facts = std::move(facts);
  return term;
}

std::optional<int64_t> Term::integer() const {
  if (constant && constant->is<bool>()) return constant->as<bool>();
  return constant && constant->is<int64_t>() ? std::optional(constant->as<int64_t>())
                                             : std::nullopt;
}

const Tensor* Term::tensor() const {
  return constant && constant->is<Tensor>() ? &constant->as<Tensor>() : nullptr;
}

DType Term::dtype() const {
  if (!facts.dtype) fail<Unsupported>("the dtype of an operand does not follow from the model");
  return *facts.dtype;
}

int64_t Term::rank() const {
  if (!facts.sizes) {
    fail<Unsupported>(
        "the number of dimensions of an operand does not follow from the model; declare its shape");
  }
  return std::ssize(*facts.sizes);
}

int64_t Term::wrap(int64_t axis, int64_t more) const {
  const int64_t count = rank() + more;
  require(axis >= -count && axis < count, "the axis {} is not among {} dimensions", axis, count);
  return axis < 0 ? axis + count : axis;
}

Term Term::knowing(const Facts& more) const {
  Term result = *this;
  auto& [dtype, sizes] = result.facts;
  if (!dtype) dtype = more.dtype;
  if (!sizes) sizes = more.sizes;
  if (!sizes || !more.sizes || sizes->size() != more.sizes->size()) return result;
  for (size_t dim = 0; dim < sizes->size(); ++dim) {
    if (!(*sizes)[dim]) (*sizes)[dim] = (*more.sizes)[dim];
  }
  return result;
}

Term Term::knowing(std::optional<DType> dtype, int64_t rank) const {
  require(rank >= 0 && rank <= int64_t{kMaxRank}, "a tensor cannot have {} dimensions", rank);
  return knowing({dtype, Facts::Sizes(rank)});
}

}  // namespace fuseline::onnx
