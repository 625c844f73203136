#pragma once

// Data as Python expressions, for a module that imports `torch`, `inf` and `nan`.

#include <string>
#include <string_view>
#include <vector>

#include "fuseline/ir/datum.h"

namespace fuseline::minify {

/// A literal, whatever bytes `text` holds.
std::string python_string(std::string_view text);

/// The items in Python's round brackets.
std::string python_tuple(const std::vector<std::string>& items);

/// Writes data with the strides that they have, and the memory that they share.
class PythonLiterals {
 public:
  /// `data` has all the values that will be written.
  explicit PythonLiterals(const std::vector<Datum>& data);

  std::string text(const Datum& datum) const;

  /// These statements must run first.
  std::vector<std::string> statements;

 private:
  std::vector<std::pair<Tensor, std::string>> tensors_;
};

}  // namespace fuseline::minify
