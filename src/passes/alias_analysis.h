#pragma once

#include <vector>

#include "ir/graph.h"

namespace fuseline {

/// Sorts a graph's mutable values into classes that may share memory, from the operators' schemas.
/// It ignores order: a write anywhere counts everywhere. The graph's inputs are one class, a
/// container is in the class of its items, and an unknown operator may keep, write and return
/// whatever it is given. Values made after the analysis count as untouched.
class AliasAnalysis {
 public:
  explicit AliasAnalysis(const Graph& graph);

  bool may_be_written(const Value* value) { return has(value, kWritten); }

  /// Whether its sizes or, for a list, its length may change.
  bool may_be_resized(const Value* value) { return has(value, kResized); }

  /// Whether the caller may come to see its memory.
  bool may_be_returned(const Value* value) { return has(value, kReturned); }

  /// Whether `node` always gives the same results, and does nothing else.
  bool is_pure(const Node& node);

  /// Records that the two may now share memory.
  void merge(const Value* a, const Value* b);

 private:
  enum Flag : uint8_t { kWritten = 1, kResized = 2, kReturned = 4 };

  size_t find(size_t id);
  bool has(const Value* value, Flag flag);
  void mark(const Value* value, int flags);
  void merge_all(const std::vector<Value*>& values, const Value*& representative);
  void analyze(const Node& node, const Value*& unknown);

  std::vector<size_t> parents_;
  std::vector<uint8_t> flags_;
};

/// Whether `node`, or one within it, must run even if its results are unused.
bool has_effects(const Node& node);

}  // namespace fuseline
