#include "executor/variation.h"

namespace fuseline {
namespace {

using enum Measure::Kind;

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
    for (int dim = 0; dim < rank; ++dim) {
      values.emplace_back(Measure{kSize, leaves, rank, dim}, tensor.sizes()[dim]);
      values.emplace_back(Measure{kStride, leaves, rank, dim}, tensor.strides()[dim]);
    }
  }

  std::vector<std::pair<Measure, int64_t>> values;
  int leaves = 0;
  int integers = 0;
};

}  // namespace

Variation Variation::fixed() {
  Variation variation;
  variation.is_fixed_ = true;
  return variation;
}

void Variation::observe(const std::vector<Datum>& arguments) {
  Measurer measurer;
  for (const Datum& argument : arguments) measurer.add(argument);

  // Groups only ever split, so the plans settle.
  std::map<std::pair<int64_t, int64_t>, int64_t> successors;
  for (const auto& [measure, value] : measurer.values) {
    History& history = histories_.try_emplace(measure, History{value}).first->second;
    history.varies |= value != history.first;
    history.group = successors.try_emplace({history.group, value}, ++groups_).first->second;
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
