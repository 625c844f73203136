#pragma once

// Specialisation runs the graph on what is known of its values, with the operators' own bodies, and
// writes down the nodes whose results are not constant. So a decided branch leaves only its side, a
// short loop a copy of its body for each iteration, and a container nothing.
//
// It is optimistic: it takes each container to be fully known, and each loop with a known condition
// to be short. Where that turns out wrong, it notes a lesson and starts again. Lessons only add up,
// so it ends. `specialize.cpp` has the operators, and `specialize_blocks.cpp` branches and loops.

#include <array>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "passes/alias_analysis.h"
#include "passes/residual.h"
#include "passes/type_tracer.h"

namespace fuseline::passes {

class Specializer {
 public:
  using Args = std::vector<Arg>;

  /// What earlier attempts have found.
  struct Lessons {
    /// How much a loop's carried value changes from iteration to iteration.
    enum class Change : uint8_t { kNone, kValue, kType };
    enum class Form : uint8_t { kUndecided, kUnrolled, kRolled };
    struct Loop {
      Form form = Form::kUndecided;
      std::vector<Change> carried;
    };

    std::set<const Value*> escaping;  ///< Containers that must exist when the program runs.
    std::map<const Node*, Loop> loops;
    bool forgets_tensors = false;  ///< A tensor is resized where that cannot be followed.
    int64_t steps = 0;             ///< Nodes visited, in all attempts.
  };

  /// Thrown to end an attempt, with the container that must escape if that is the reason.
  struct Restart {
    const Value* container = nullptr;
  };

  Specializer(Graph& graph, const AliasAnalysis& aliases, size_t values, Lessons& lessons);

  /// Adds what is left of `nodes` to the graph, and returns the new outputs. Without `patterns`,
  /// it knows of the inputs what their types say.
  std::vector<Value*> run(const std::vector<Node*>& nodes, const Args* patterns);

 private:
  class Knowledge : public TypeTracer {
   public:
    IntExpr read_integer(const Sym& /*tensor*/) override { return runtime_symbol(symbols++); }
    void check(const Sym& /*condition*/, const std::string& /*message*/) override { ++checks; }
    void pin_floats(uint64_t inputs) override;

    Tracer* owner_of_floats = nullptr;
    size_t symbols = 0;
    size_t checks = 0;
  };

  /// Where a list or a dict was made.
  struct Origin {
    const Value* value;
    const Residual::Scope* scope;
    Arg container;
  };

  /// One of the results of a branch or a loop, from its two sources.
  struct Merge {
    Arg sources[2];  ///< None, if it is never used.
    Type type;
  };

  /// The values of a block's outputs, or nothing if it always raises.
  using Outcome = std::optional<Args>;

  Args inputs_like(const Args& patterns);
  Arg with_own_floats(const Arg& pattern);
  Arg any_value_of(Value* value);
  Args read(const std::vector<Value*>& values) const;
  void define(const Value* value, Arg known, Value* residual = nullptr);
  void note_origin(const Value* value, const Arg& known);
  bool may_be_written(const Arg& container) const;
  bool is_exhausted() const;

  /// `known` as a value that other nodes may keep, or write through.
  Value* hand_over(const Arg& known, const Type& declared);
  void escape_if_written(const Arg& known);

  bool run(const std::vector<Node*>& nodes);
  Outcome run(const Block& block);
  bool run_operator(const Node& node);
  std::optional<Args> evaluate(const Node& node, const Operator& op, const Args& arguments);
  void check_writes(const Effects& effects, const Args& arguments);
  Node* leave(const Node& node, const Args& arguments, bool keeps_arguments);
  void leave_unknown(const Node& node, const Effects& effects, const Args& arguments);

  bool run_if(const Node& node);
  bool run_loop(const Node& node);
  bool unroll(const Node& node, Args& state);
  void roll(const Node& node, const Args& arguments);
  bool try_to_roll(const Node& node, const Args& arguments, Args& examples, Node* loop);

  using Sources = std::array<const Arg*, 2>;
  Arg merge(Sources sources, const Type& declared, bool shares, Node* node,
            std::vector<Merge>& merges, const std::string& name);
  bool is_visible(const Arg& container) const;
  bool can_merge_items(const Arg& container, bool shares);

  const AliasAnalysis& aliases_;
  Lessons& lessons_;
  Knowledge tracer_;
  Residual residual_;
  Args values_;

  /// The memory of each input, by that of its pattern.
  std::map<const Storage*, Sym> input_memories_;

  std::unordered_map<const void*, Origin> origins_;
  std::set<const void*> merged_;  ///< Containers whose items a branch has passed on.

  bool knows_inputs_ = false;  ///< Else any two of them may be one object.
  int64_t tensor_nodes_ = 0;
  int64_t unknowns_ = 0;

  /// The outermost loop that is being unrolled, and the counts at its start.
  const Node* unrolling_ = nullptr;
  int64_t steps_before_ = 0;
  int64_t nodes_before_ = 0;
};

}  // namespace fuseline::passes
