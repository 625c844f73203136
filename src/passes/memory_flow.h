#pragma once

#include <unordered_map>
#include <vector>

#include "passes/effects.h"

namespace fuseline {

/// What one walk over a graph learns of its memory, for `AliasAnalysis` to answer from.
///
/// Values that may share memory are in one class. The graph's inputs are in the class `outside`,
/// with all that unknown operators are given or return. A list or tuple that the graph builds is
/// *exact*: it has a class of its own and keeps its items apart, until it is written or flows
/// somewhere that we cannot follow. Then it and its items become one class.
///
/// A position counts nodes in the order of the text, from 1.
class MemoryFlow {
 public:
  explicit MemoryFlow(const Graph& graph);

  struct Facts {
    uint32_t parent = 0;
    uint32_t position = 0;  ///< Where the value is defined.
    bool is_mutable : 1 = false;
    bool is_exact : 1 = false;
    bool is_computed : 1 = false;  ///< It comes from an operator without effects, or is a constant.
    bool is_returned : 1 = false;  ///< It, or a view or holder of it, may reach the caller.
    bool persists : 1 = false;     ///< Whether the memory of its alias class outlives a call.
    bool stores : 1 = false;       ///< Of a class: a write may make one member refer to another.
  };

  struct Write {
    uint32_t value;
    uint32_t position;
    bool resizes;
    bool is_of_container = false;
  };

  /// The first and last positions of a node whose blocks may run more than once.
  struct Span {
    uint32_t first;
    uint32_t last;
  };

  /// The id that stands for the class of `id`.
  uint32_t class_of(uint32_t id);

  /// By `Value::id()`, and then one for `outside`.
  std::vector<Facts> facts;
  std::vector<Write> writes;             ///< In order.
  std::vector<const Value*> containers;  ///< Those that were exact when they were built, in order.
  std::unordered_map<const Node*, Span> loops;

 private:
  void visit(const Block& block);
  void visit_blocks(const Node& node);
  void visit_constant(const Value& value);
  void visit_unknown(const Node& node);
  void visit_operator(const Node& node, const Effects& effects);
  void visit_write(const Node& node, size_t index, const Effects& effects);
  bool visit_container(const Node& node);

  void define(const Node& node);
  void unite(uint32_t a, uint32_t b);
  void collapse(const Value* value);
  void join_outside(const std::vector<Value*>& values);

  /// Records that `result` may be, view or hold `source`, or an item of it.
  void derive(const Value* result, const Value* source);
  void find_returned(const Graph& graph);

  uint32_t outside_;
  uint32_t position_ = 0;
  std::vector<std::pair<uint32_t, uint32_t>> sources_;  ///< Results, and what they derive from.
  std::unordered_map<const void*, uint32_t> constants_;
  std::vector<const Value*> compared_;  ///< The values that are compared by identity.
};

/// Whether `node` only puts values into a list or a tuple.
bool builds_container(const Node& node);

/// Whether `node` only takes items out of its first input.
bool opens_container(const Node& node);

}  // namespace fuseline
