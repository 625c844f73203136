#pragma once

// Builds a graph from the operators that a run of Python code dispatches. It works out the type of
// each result, so the code can go on without the data. Where the code asks for a size, the answer
// is another node; where it needs a plain number, the graph gets an assertion of that number.

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "capture/assumptions.h"
#include "capture/fingerprint.h"
#include "formats/graph_builder.h"

namespace fuseline {

class Recorder {
 public:
  using Values = std::vector<Value*>;

  /// One use of an operator. `attributes` are for a node whose overload the table lacks.
  struct Call {
    std::string kind;
    Values arguments;
    size_t results = 1;
    std::vector<Attribute> attributes;
  };

  /// Why a call could not be recorded from its types.
  enum class Obstacle : uint8_t {
    kNone,
    kNeedsData,  ///< A number or a size among its results depends on elements.
    kLacking,    ///< Fuseline lacks the operator, or this use of it.
    kRejected,   ///< Fuseline takes its arguments to be wrong.
  };

  struct Outcome {
    Obstacle obstacle = Obstacle::kNone;
    Values results;  ///< One that is the very object of an argument is that argument.
    Values written;  ///< The inputs and weights whose memory it may write.
  };

  /// The operators since the last piece, as a graph of its own.
  struct Piece {
    Graph graph;
    Values inputs;  ///< What its inputs stand for here.
  };

  /// A point that `rewind` can go back to.
  struct Mark {
    size_t nodes;
    size_t pending;
    int open_blocks;
    Fingerprint::State fingerprint;
  };

  /// With an `earlier` recording of the same call, this one is symbolic: sizes that are dynamic or
  /// depend on data are values, and what could not be inferred is taken from that recording.
  explicit Recorder(const Recorder* earlier = nullptr);

  GraphBuilder& builder() { return builder_; }

  // What comes from outside.

  /// Declares a name for the types of inputs, with its value in this call.
  void declare_size(const std::string& name, int64_t value, IntExpr::Range range);

  /// A tensor, an int or an opaque value. `sizes` has the expression of each size that is dynamic.
  /// An int is always dynamic, within `range`.
  Value* add_input(const std::string& name, const Datum& example, const PartialShape& sizes = {},
                   IntExpr::Range range = {INT64_MIN, INT64_MAX});

  /// One without a name is a literal, such as that of `torch.tensor`.
  Value* add_weight(const std::string& name, const Tensor& tensor);
  Value* constant(const Datum& value);
  Value* list(const Values& items);

  /// Replaces a weight by a new input, since the code turns out to write it.
  Value* make_input(Value* weight);

  // Operators.

  /// Adds the call, unless there is an obstacle.
  Outcome infer(const Call& call);

  /// Adds a call that has run, with its `results`. In a symbolic recording those are the earlier
  /// one's. `depends_on_data` says whether the sizes of the results may.
  Values add_evaluated(const Call& call, const std::vector<Datum>* results, bool depends_on_data);

  /// The items of a list that an operator has returned.
  Values unpack(Value* list);

  /// These throw `Unsupported` unless both sides, or all iterations, give tensors of the same
  /// types.
  Values branch(Value* condition, const GraphBuilder::Body& when_true,
                const GraphBuilder::Body& when_false);
  Values loop(const Values& first, const GraphBuilder::Body& goes_on,
              const GraphBuilder::Body& step);

  Mark mark() const;
  void rewind(const Mark& mark);

  /// Leaves the operators since `mark` out of the fingerprint. They must have made no new memory.
  void forget_fingerprint(const Mark& mark) { fingerprint_.state = mark.fingerprint; }

  // Questions.

  /// The type of a tensor, or a number, as it is in this call. A tensor has no memory.
  Datum example(const Value* value) const;

  /// The rank or the sizes. A size is a constant that the graph then relies on, or else a value.
  /// PyTorch's own code `prefers_values`, since it asks for many sizes that it does not use.
  int64_t rank(Value* tensor);
  std::vector<std::variant<int64_t, Value*>> sizes(Value* tensor, bool prefers_values);

  /// Where a view starts within the input or the result that it views, if that is a constant.
  std::optional<int64_t> offset(const Value* tensor);

  /// A function of numbers, by its name in Python. Null if it is not known.
  Value* number(std::string_view function, const Values& operands);

  /// Makes the graph rely on the value that a number has in this call.
  void pin(Value* number);

  /// Whether another call of the graph may give `value` other sizes, or another number.
  bool varies(const Value* value) const { return known(value).doubts != 0; }

  /// The input or the weight whose memory `tensor` may view; else `tensor` or another result.
  Value* root(const Value* tensor) const;
  bool views_weight(const Value* tensor) const { return root(tensor)->constant() != nullptr; }

  /// How many assumptions only a run can check, and how many of those tie down more than a bool.
  int64_t late_assumptions() const { return late_assumptions_; }
  int64_t late_numbers() const { return late_numbers_; }

  /// The declared names that the graph allows only one value for.
  std::vector<std::string> fixed_sizes() const;

  // Results.

  /// Cuts out the operators that have not yet run. The caller holds `wanted` from then on.
  Piece cut(const Values& wanted);
  bool has_pending() const { return !pending_.empty(); }

  /// The graph of the whole call.
  Graph finish(const Values& outputs);

  /// After `finish`, equal for recordings that did the same to tensors at the present sizes.
  size_t fingerprint() const { return fingerprint_.state.hash; }

 private:
  /// What another call of the graph may change about a value. Results inherit these.
  enum Doubt : uint8_t {
    kVaries = 1,      ///< It derives from a dynamic size or int.
    kDecided = 2,     ///< An operator has asked about those, so even a constant size may change.
    kRankVaries = 4,  ///< It derives from a `squeeze` of dynamic sizes.
    kAllDynamic = 8,  ///< No expression describes its sizes.
    kLate = 16,       ///< It is known only when the program runs.
  };

  struct Known {
    std::optional<Arg> arg;
    uint8_t doubts = 0;
    Value* root = nullptr;  ///< Null if it is its own.
    bool is_held = false;   ///< The caller has its elements, so pieces take it as an input.
    bool is_pinned = false;
    Value* rank = nullptr;            ///< The last answer to that question.
    std::map<int64_t, Value*> sizes;  ///< The last answer about the size of each dimension.
  };

  Known& known(const Value* value);
  const Known& known(const Value* value) const { return known_[value->id()]; }
  const Arg& arg(const Value* value);
  void hold(const Value* value) { known(value).is_held = true; }
  Value* define(Value* value, Arg arg, uint8_t doubts);
  Value* define_like(Value* value, const Value* model, uint8_t doubts);
  uint8_t doubts_of(const Values& values) const;
  IntExpr with_symbols(const IntExpr& size, uint8_t& doubts) const;

  Node* insert(const Call& call);
  void run(const Node& node);
  bool is_at_hand(const Value* value) const;
  void run_since(size_t first);
  void find_root(Value* result, const Node& node);
  void assume(Value* condition, const std::string& text, bool is_number);
  void require_alike(const Values& a, const Values& b);

  GraphBuilder builder_;
  ShapeTracer tracer_;
  std::deque<Known> known_;  ///< By `Value::id()`.
  std::vector<const Node*> pending_;
  int open_blocks_ = 0;

  std::map<std::string, IntExpr> symbols_;
  std::shared_ptr<std::vector<Guard>> asked_ = std::make_shared<std::vector<Guard>>();
  std::vector<Guard> equalities_;  ///< The equalities among all the guards so far.

  bool is_symbolic_;
  std::vector<std::pair<std::string, std::vector<Datum>>> answers_;  ///< Kinds and results.
  size_t next_answer_ = 0;

  Fingerprint fingerprint_;
  int64_t late_assumptions_ = 0;
  int64_t late_numbers_ = 0;
};

}  // namespace fuseline
