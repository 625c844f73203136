#pragma once

// A tensor that only the fallback can use, such as a complex one, travels as a handle: a `Tensor`
// with more dimensions than any other, whose owner is the fallback's own object. A function that
// is given one runs node by node.

#include <memory>
#include <vector>

#include "ir/datum.h"
#include "support/ranges.h"

namespace fuseline {

inline Tensor foreign_handle(std::shared_ptr<void> object) {
  const Dims ones(kMaxRank + 1, 1);
  void* data = object.get();
  return {DType::kUInt8, ones, ones, data, std::move(object)};
}

inline bool is_foreign(const Tensor& tensor) { return tensor.sizes().size() > kMaxRank; }

inline bool has_foreign(const std::vector<Datum>& values) {
  return any_of(values, [](const Datum& value) {
    return value.items() ? has_foreign(*value.items())
                         : value.is<Tensor>() && is_foreign(value.as<Tensor>());
  });
}

}  // namespace fuseline
