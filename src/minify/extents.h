#pragma once

#include <vector>

#include "minify/search.h"

namespace fuseline::minify {

/// A whole number that a case is given, and that could be smaller.
struct Extent {
  int64_t value;

  /// A size of the tensor `givens()[given]`, or with a `dim` of -1, that leaf itself.
  const Value* holder = nullptr;
  size_t given = 0;
  int64_t dim = -1;
  int64_t dims_after = -1;

  /// Or else a constant operand of a node, or an item of one.
  const Node* user = nullptr;
  size_t operand = 0;
  int64_t item = -1;

  /// What the list that holds it is known by, or null if it stands alone.
  const void* list() const;
};

/// The extents of a case, and the cases that it becomes with other values for them.
class Extents {
 public:
  explicit Extents(const Subject& base);

  const std::vector<Extent>& all() const { return all_; }
  Dims values() const;

  /// The numbers of those that `node` depends on, the nearest first.
  std::vector<size_t> feeding(const Node& node) const;

  /// Tensors keep their first elements, or their last. Sizes that the inputs' types name change
  /// together. Null if the result is not well formed.
  Candidate with(Dims values, bool keeps_last) const;

  const Subject& base;

 private:
  bool follow_names(Dims& values) const;
  std::vector<Datum> leaves_for(const Dims& values, bool keeps_last) const;

  std::vector<Given> givens_;
  std::vector<bool> is_shared_;
  std::vector<Extent> all_;
};

}  // namespace fuseline::minify
