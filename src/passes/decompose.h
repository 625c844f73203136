#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"
#include "passes/alias_analysis.h"

namespace fuseline {

/// Turns a graph of ATen operators into one of primitives. That has an input for each tensor and
/// float among the arguments, and then one for the seed if it draws random numbers. It has an
/// output for each new block of memory that the results view.
///
/// Most writes vanish on the way. What is written is held back as a value, which later reads and
/// writes of the same elements use in place of the memory. An `fl::write` is left only where other
/// elements of that memory are needed, or where the memory outlives the call or the block.
///
/// Branches and loops must have been specialised, so that their results have types.
class Decomposer : public Tracer {
 public:
  /// Arguments are made with these, in order, before `run`.
  Sym tensor_input(DType dtype, const Layout& layout);
  Real float_input(double value);

  /// Returns the outputs of `graph`. Each tensor views an input or an output of `primitives`.
  /// Throws `Undecided` if the graph cannot be one plan.
  std::vector<Arg> run(const Graph& graph, const std::vector<Arg>& arguments);

  /// If `run` has thrown: the node of the graph's body that is to blame.
  const Node* obstacle() const { return outermost_; }

  /// For the memory that a result views, its place among the inputs and then the outputs.
  int place_of(const Sym& result) const { return places_.at(result.storage().value); }

  bool is_written(const Sym& input) const { return written_.contains(input.storage().value); }
  bool needs_seed() const { return seed_.has_value(); }

  /// The float inputs for whose present values alone the graph of primitives is right.
  uint64_t pinned_floats() const { return pinned_; }

  Sym constant(const Tensor& tensor) override;
  Sym seed() override;
  void pin_floats(uint64_t inputs) override { pinned_ |= inputs; }

  IntExpr read_integer(const Sym& tensor) override;
  IntExpr read_bounded(const Sym& tensor, const IntExpr& most) override;
  void check(const Sym& condition, const std::string& message) override;
  void loop(const IntExpr& count, const LoopBody& iteration,
            const std::optional<Sym>& goes_on) override;

  Graph primitives;
  bool has_control = false;  ///< Whether `primitives` has any of the nodes of `ops/control.h`.

  /// A branch or a loop copies its results. Where the program would return an input itself, the
  /// caller must get that input and not the copy, so such an output has a further int64 output, its
  /// tag. After a run, a negative tag says that the output is new. Any other tag is the number of
  /// the input, plus `kTagBase` times the offset within it. Each pair has the places of both.
  std::vector<std::pair<int, int>> tagged_outputs;
  static constexpr int64_t kTagBase = 1 << 14;

  /// For each size, stride and offset of a result that depends on the data, and for the elements of
  /// such an output, the place of an int64 output that has its value.
  std::vector<std::pair<IntExpr, int>> measured_outputs;

  bool has_data_sizes() const { return has_data_sizes_; }

  /// Makes each tensor and number among the results a row-major output of its own.
  bool copies_results = false;

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override;

 private:
  using Args = std::vector<Arg>;
  using Memories = std::set<const Value*>;

  /// Memory that has been written. The last write is held back, so that it may never be needed.
  struct Written {
    const Value* first;  ///< The version before any write, by which the memory is known.
    Value* version;      ///< The present contents, without the write that is held back.

    Value* held = nullptr;   ///< The value of that write, if there is one.
    Layout held_at;          ///< The elements that it goes to.
    bool holds_all = false;  ///< Whether those are all of the memory.
  };

  /// The memory for a result of a branch, or for a value that a loop carries.
  struct Slot {
    Type::Kind kind;
    Sym memory;
  };

  /// A slot holds a copy, where the program only gave a tensor another name.
  struct SlotAliases {
    Memories memories;           ///< The tensors that the slot may be, in the program's view.
    std::optional<Sym> tag;      ///< See `tagged_outputs`.
    const Node* node = nullptr;  ///< The outermost branch or loop that the slot belongs to.
  };

  /// Two memories that the program may take for one, from the time `since` of `clock_` on. If
  /// either is written after that, the copy would show, so the graph cannot be one plan.
  struct PossibleAlias {
    const Value* copy;
    const Value* original;
    int64_t since;
    const Node* node;
  };

  static Type stored_type(DType dtype, const Layout& layout);
  Args read(const std::vector<Value*>& values) const;
  using Tracer::read;
  void define(const std::vector<Value*>& values, const Args& results);
  bool run(const Block& block);
  void run_operator(const Node& node);
  bool is_outside(const Written& memory) const;
  int add_output(const Sym& tensor);

  // These are in `decompose_sizes.cpp`.
  static void require_bounded(const Layout& layout);
  Value* join_by_writes(int64_t dim, const std::vector<Sym>& parts, const Storage& result);
  void note_possible_view(const Node& node);
  void measure(const Args& results);

  // These are in `decompose_blocks.cpp`.
  void run_if(const Node& node);
  void run_loop(const Node& node);
  void raise(const std::string& message);
  Node* append_control(std::string_view kind, const std::vector<Sym>& operands);
  void within(Block& block, const std::function<void()>& fill);
  void settle();
  void store(const Sym& target, const Sym& value);
  Sym empty(DType dtype, const Layout& layout);
  Slot slot_for(const Value& value, const Value& result);
  Arg contents(const Slot& slot);
  Sym tag_of(const Sym& tensor);
  std::vector<Memories> fill(const std::vector<Slot>& slots, const Args& values,
                             const std::vector<bool>& are_disposable = {});
  void note_aliases(const Slot& slot, const Memories& memories);
  void forget_literals(const Node& loop);
  void require_unseen_copies(const Args& results);

  Node* append(const Primitive& primitive, const std::vector<Value*>& inputs, const Type& type);
  Value* view(Value* base, const Layout& layout);
  Value* value_of(const Sym& tensor);
  void write(const Primitive& primitive, const std::vector<Sym>& operands);
  void flush(Written& memory);
  Arg publish(const Arg& result);

  std::map<const Value*, Written*> written_;  ///< The key is `Written::first`.
  std::list<Written> in_order_;
  std::multimap<const void*, Sym> constants_;
  std::map<const Value*, int> places_;
  std::optional<Sym> seed_;
  const Node* current_ = nullptr;
  int current_place_ = -1;
  std::vector<Arg> current_inputs_;
  std::map<int, std::vector<Node*>> checks_;  ///< Each operator's checks of data, by its place.
  int floats_ = 0;
  uint64_t pinned_ = 0;

  Block* block_ = &primitives.body();
  Args values_;
  std::set<const void*> given_containers_;
  std::optional<AliasAnalysis> aliases_;  ///< It is made only for a graph with blocks.
  const Node* outermost_ = nullptr;
  const Node* last_reader_ = nullptr;  ///< The last outermost node with a runtime symbol.
  size_t symbols_ = 0;
  bool has_data_sizes_ = false;

  /// The sizes that have been read since memory last changed within a block, with their tensors.
  std::vector<std::pair<const Value*, IntExpr>> sizes_read_;

  std::map<const Value*, SlotAliases> slot_aliases_;
  std::vector<PossibleAlias> possible_aliases_;
  std::map<const Value*, int64_t> last_writes_;
  int64_t clock_ = 0;                  ///< Counts the program's writes.
  std::optional<int64_t> loop_start_;  ///< The clock at the start of the outermost loop.
};

}  // namespace fuseline
