#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "loops/kernel.h"
#include "loops/target.h"

namespace fuseline::loops {

/// Where a kernel's parameter points during a call.
struct Location {
  enum class Kind : uint8_t { kArgument, kConstant, kArena };

  Kind kind;
  IntExpr position;  ///< An index among the inputs and outputs or the constants, or a byte offset.
  int64_t offset = 0;  ///< In bytes, from there.
};

/// What to say when one of a kernel's checks fails.
struct Check {
  std::string complaint;  ///< If it is empty, an index is out of range.
  std::string operation;
  std::string whereabouts;
};

/// What a step does, for profiles and reports.
struct Work {
  std::string schedule;            ///< As in `matmul`.
  std::vector<const Node*> nodes;  ///< The primitives that it computes.
  IntExpr operations;              ///< Of arithmetic; a multiply-add counts as two.
  IntExpr bytes;                   ///< Of all that it reads and writes, each counted once.
};

struct Step {
  int kernel;
  std::vector<Location> parameters;
  std::vector<Check> checks;
  Work work;
};

/// What the entry point does next.
struct Action {
  enum class Kind : uint8_t {
    kRun,        ///< Runs the step `number`.
    kAssign,     ///< Gives the runtime symbol `symbol` the `value`.
    kLoad,       ///< Gives it the int64 that lies `value` bytes into `place`.
    kSkip,       ///< Goes on at the action `number`.
    kSkipIfNot,  ///< Does so unless the bool there holds.
    kSkipFrom,   ///< Does so if `symbol` is at least `value`.
    kRepeat,     ///< Goes back to the action `number`, unless the call is interrupted.
    kRaise,      ///< Fails with the message `number`.
  };

  Kind kind;
  int number = 0;
  IntExpr symbol;
  IntExpr value;
  Location place;

  bool is_jump() const { return kind >= Kind::kSkip && kind <= Kind::kRepeat; }
};

/// All that a call does: kernels, over the arguments, the constants and one arena.
struct Plan {
  std::vector<Kernel> kernels;  ///< No two are equal.
  std::vector<Step> steps;
  std::vector<Action> actions;
  std::vector<Tensor> constants;
  IntExpr arena_bytes;
  int64_t scratch_bytes = 0;  ///< The most that a kernel needs for each thread.

  Shape runtime_symbols;            ///< Kernels find their values after those of the sizes.
  std::vector<std::string> raises;  ///< The messages.
  std::deque<Graph> stretches;      ///< Hold the steps' nodes, if there is control flow.

  /// The symbols whose values a kernel is given.
  Shape with_runtime_symbols(Shape sizes) const {
    sizes.insert(sizes.end(), runtime_symbols.begin(), runtime_symbols.end());
    return sizes;
  }

  std::string str() const;
};

/// Fuses, schedules and lays out a graph of primitives. It first calls `prepare` on the graph, or,
/// if that has control flow, on each stretch between.
Plan make_plan(Graph& primitives, const Target& target, const std::function<void(Graph&)>& prepare);

}  // namespace fuseline::loops
