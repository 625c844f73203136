#pragma once

#include <string_view>
#include <unordered_map>

#include "ops/argument.h"

namespace fuseline {

/// A hash of what a recording does to memory, with each symbol at its present value. A view counts
/// only as the layout that it gives, since PyTorch leaves out some that it knows to change nothing.
class Fingerprint {
 public:
  struct State {
    size_t hash = 0;
    size_t storages = 0;
  };

  void add_text(std::string_view text);
  void add(const Arg& value);

  void add_elements(const Tensor& literal);

  State state;

 private:
  void add_size(const IntExpr& size);

  std::unordered_map<const Storage*, size_t> numbers_;  ///< In the order of first sight.
};

}  // namespace fuseline
