#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace fuseline::pt2 {

/// Appends nodes to a graph, up to a limit on their number.
class Builder {
 public:
  Graph graph;
  Source source;  ///< For the nodes that follow.

  Node* insert(std::string_view kind, const std::vector<Value*>& inputs,
               const std::vector<Type>& types);

  /// One for each value, outside all blocks.
  Value* constant(const Datum& value);
  Value* list(const std::vector<Value*>& items);

  /// A function of numbers, by its name in Python (`floordiv`, `sym_max`) or in SymPy (`FloorDiv`).
  /// Null if it is not known.
  Value* number(std::string_view function, const std::vector<Value*>& operands);

  /// Makes a call fail unless `condition` holds. The message says what it was exported for.
  void assume(Value* condition, std::string_view text);

  /// Makes a call fail unless an int, or a float that stands for one, is exact as a double.
  void assume_exact(Value* value);

  /// While it lives, nodes go into `block`, which belongs to the last node inserted.
  class Inside {
   public:
    Inside(Builder& builder, Block* block) : builder_(builder) { builder.open_.push_back(block); }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside() { builder_.open_.pop_back(); }

   private:
    Builder& builder_;
  };

 private:
  struct Sameness {
    size_t operator()(const Datum& value) const { return value.hash(); }
    bool operator()(const Datum& a, const Datum& b) const { return a.identical(b); }
  };

  /// What is known of an int: a bound, and the sizes whose product it is, if it is that.
  struct Magnitude {
    double most = 0x1p63;
    std::vector<const Value*> sizes;
  };

  void count(size_t parts);
  Magnitude magnitude_of(const Value* value) const;

  /// One node of arithmetic. Python's ints are unbounded, so a call fails where this overflows.
  Value* checked(std::string_view kind, const std::vector<Value*>& operands, Type::Kind result);
  void assume_within(Value* value, Value* most);

  std::vector<Block*> open_;
  std::unordered_map<Datum, Value*, Sameness, Sameness> constants_;
  std::unordered_map<const Value*, Magnitude> magnitudes_;
  size_t spent_ = 0;
};

}  // namespace fuseline::pt2
