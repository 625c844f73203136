#include "executor/variation.h"

#include <array>
#include <set>

#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using enum Measure::Kind;

bool holds_indices(const Tensor& tensor) {
  return contains(std::array{DType::kBool, DType::kInt32, DType::kInt64}, tensor.dtype());
}

struct Measurer {
  void add(const Datum& argument) {
    if (argument.is<int64_t>())
      values.emplace_back(Measure{kInteger, integers++}, argument.as<int64_t>());
    if (argument.is<Tensor>()) add(argument.as<Tensor>());
    leaves += argument.is<Tensor>() || argument.is<double>();
    if (!argument.items()) return;
    for (const Datum& item : *argument.items()) add(item);
  }

  void add(const Tensor& tensor) {
    const auto rank = static_cast<int>(tensor.sizes().size());
    if (holds_indices(tensor)) of_indices.insert(leaves);
    for (int dim = 0; dim < rank; ++dim) {
      values.emplace_back(Measure{kSize, leaves, rank, dim}, tensor.sizes()[dim]);
      values.emplace_back(Measure{kStride, leaves, rank, dim}, tensor.strides()[dim]);
    }
  }

  std::vector<std::pair<Measure, int64_t>> values;
  std::set<int> of_indices;  ///< The places of the tensors that look like indices or masks.
  int leaves = 0;
  int integers = 0;
};

}  // namespace

Variation Variation::fixed() {
  Variation variation;
  variation.is_fixed_ = true;
  return variation;
}

Variation Variation::with_zeros() const {
  Variation variation = *this;
  variation.has_zeros_ = true;
  return variation;
}

void Variation::observe(const std::vector<Datum>& arguments) {
  Measurer measurer;
  for (const Datum& argument : arguments) measurer.add(argument);

  // Groups only ever split, so the plans settle.
  std::map<std::pair<int64_t, int64_t>, int64_t> successors;
  std::set<int> resized;
  for (const auto& [measure, value] : measurer.values) {
    History& history = histories_.try_emplace(measure, History{value}).first->second;
    history.varies |= value != history.first;
    history.group = successors.try_emplace({history.group, value}, ++groups_).first->second;
    if (history.varies && measure.kind == kSize) resized.insert(measure.place);
  }

  // A dynamic outermost size costs little speed, and saves the compilation that is likely to be
  // next.
  for (const auto& [measure, value] : measurer.values) {
    if (measure.kind == kSize && resized.contains(measure.place))
      histories_.at(measure).varies |=
          measure.dim == 0 || measurer.of_indices.contains(measure.place);
  }
}

bool Variation::varies(const Measure& measure) const {
  const auto found = histories_.find(measure);
  return found != histories_.end() && found->second.varies;
}

int64_t Variation::group(const Measure& measure) const {
  const auto found = histories_.find(measure);
  return found == histories_.end() ? 0 : found->second.group;
}

}  // namespace fuseline
