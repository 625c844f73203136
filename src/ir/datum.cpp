#include "fuseline/ir/datum.h"

#include <bit>

#include "fuseline/ir/type.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "support/hash.h"

namespace fuseline {
namespace {

bool identical_tensors(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes() || a.strides() != b.strides() ||
      a.provenance.is_conjugate != b.provenance.is_conjugate)
    return false;
  return a.address() == b.address() ||
         (a.numel() <= kSmallTensor &&
          std::ranges::equal(a.values(), b.values(), &Scalar::has_same_bits));
}

size_t hash_tensor(const Tensor& tensor) {
  if (tensor.numel() > kSmallTensor) return std::hash<void*>()(tensor.address());
  size_t seed = 0;
  for (const Scalar& value : tensor.values()) seed = hash_combine(seed, value.bits());
  return seed;
}

}  // namespace

const std::vector<Datum>* Datum::items() const {
  if (is<List>()) return &as<List>().items;
  if (is<Dict>()) return &as<Dict>().items;
  return is<Tuple>() ? &as<Tuple>().items : nullptr;
}

Datum Datum::with_items(std::vector<Datum> items) const {
  if (is<Dict>()) return Dict{std::move(items)};
  return is<List>() ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
}

bool Datum::identical(const Datum& other) const {
  if (value_.index() != other.value_.index()) return false;
  if (is<bool>()) return as<bool>() == other.as<bool>();
  if (is<int64_t>()) return as<int64_t>() == other.as<int64_t>();
  if (is<double>()) return Scalar(as<double>()).bits() == Scalar(other.as<double>()).bits();
  if (is<Complex>()) return Scalar(as<Complex>()).has_same_bits(other.as<Complex>());
  if (is<std::string>()) return as<std::string>() == other.as<std::string>();
  if (is<Device>()) return as<Device>().name == other.as<Device>().name;
  if (is<Tensor>()) return identical_tensors(as<Tensor>(), other.as<Tensor>());
  if (is<None>()) return true;
  if (is<Opaque>()) return as<Opaque>().object == other.as<Opaque>().object;
  return std::equal(items()->begin(), items()->end(), other.items()->begin(), other.items()->end(),
                    [](const Datum& a, const Datum& b) { return a.identical(b); });
}

size_t Datum::hash() const {
  size_t seed = value_.index();
  if (is<bool>()) return hash_combine(seed, as<bool>());
  if (is<int64_t>()) return hash_combine(seed, as<int64_t>());
  if (is<double>()) return hash_combine(seed, std::bit_cast<uint64_t>(as<double>()));
  if (is<std::string>()) return std::hash<std::string>()(as<std::string>());
  if (is<Tensor>()) return hash_tensor(as<Tensor>());
  if (items()) {
    for (const Datum& item : *items()) seed = hash_combine(seed, item.hash());
  }
  return seed;
}

void Datum::wrong_kind(const Datum& wanted) const {
  const Type type = wanted.is<Tensor>() ? Type::tensor() : Type::of(wanted);
  fail("expected {}, but found {}", type.str(), Type::of(*this).str());
}

void for_each_leaf(const Datum& datum, const LeafVisitor& visit, const std::string& path) {
  if (!datum.items()) return visit(datum, path);
  for (size_t index = 0; index < datum.items()->size(); ++index)
    for_each_leaf((*datum.items())[index], visit, fmt::format("{}.{}", path, index));
}

Datum map_leaves(const Datum& datum, const std::function<Datum(const Datum&)>& replacement) {
  if (!datum.items()) return replacement(datum);
  return datum.with_items(
      mapped(*datum.items(), [&](const Datum& item) { return map_leaves(item, replacement); }));
}

bool has_opaque(const std::vector<Datum>& data) {
  return any_of(data, [](const Datum& datum) {
    return datum.items() ? has_opaque(*datum.items()) : datum.is<Opaque>();
  });
}

void collect_tensors(const Datum& datum, std::vector<Tensor>& tensors) {
  for_each_leaf(datum, [&](const Datum& leaf, const std::string&) {
    if (leaf.is<Tensor>()) tensors.push_back(leaf.as<Tensor>());
  });
}

}  // namespace fuseline
