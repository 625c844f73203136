#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "fuseline/ir/datum.h"
#include "fuseline/ir/type.h"

namespace fuseline {

class Block;
class Graph;
class Node;

/// How deep blocks, types and constants may nest. Code may recurse on nesting, never on length.
constexpr int kMaxNesting = 200;

inline constexpr std::string_view kConstant = "prim::Constant";
inline constexpr std::string_view kIf = "prim::If";
inline constexpr std::string_view kLoop = "prim::Loop";
inline constexpr std::string_view kRaise = "prim::RaiseException";
inline constexpr std::string_view kUninitialized = "prim::Uninitialized";
inline constexpr std::string_view kListConstruct = "prim::ListConstruct";
inline constexpr std::string_view kTupleConstruct = "prim::TupleConstruct";

/// Input number `index` of `user`.
struct Use {
  Node* user;
  uint32_t index;
};

/// A value in static single assignment form: a node's output or a block's input.
class Value {
 public:
  Type type;

  /// A hint for the printer, which makes names unique.
  std::string name;

  /// Its producer. A block's inputs come from a node outside the block's list.
  Node* node() const { return node_; }

  /// Small and unique within the graph, for tables indexed by value.
  uint32_t id() const { return id_; }

  /// The uses are in no particular order.
  const std::vector<Use>& uses() const { return uses_; }
  void replace_all_uses_with(Value* other);

  /// The value of the `prim::Constant` that produces this, else null.
  const Datum* constant() const;

 private:
  friend Graph;
  friend Node;

  Node* node_ = nullptr;
  uint32_t id_ = 0;
  std::vector<Use> uses_;
};

/// An attribute's text that Fuseline does not understand, and prints back as it was.
struct Verbatim {
  std::string text;
};

struct Attribute {
  std::string name;
  std::variant<Datum, IntExpr, Verbatim> value;

  bool identical(const Attribute& other) const;
};

/// Where a node came from.
struct Source {
  std::string mark;   ///< As in `model.py:12:4`.
  std::string scope;  ///< The module path that the tracer recorded.
  int line = 0;       ///< Its line in the text that was parsed, if any.
};

class Node {
 public:
  /// As in `aten::add`.
  std::string kind;
  std::vector<Attribute> attributes;
  Source source;

  const std::vector<Value*>& inputs() const { return inputs_; }
  const std::vector<Value*>& outputs() const { return outputs_; }
  const std::vector<Block*>& blocks() const { return blocks_; }
  Value* output() const { return outputs_.front(); }

  /// The block that holds the node; null before it is placed and after it is erased.
  Block* owner() const { return owner_; }

  void add_input(Value* value);
  void set_input(size_t index, Value* value);
  void clear_inputs();

  const Attribute* find_attribute(std::string_view name) const;

  /// The attribute `name`, which must be there and be a `Datum`.
  const Datum& attribute(std::string_view name) const;

  /// Places the node, which is in no block, before `position`. Returns the node.
  Node* insert_before(Node* position);

  /// Takes the node out of its block, and places it before `position`.
  void move_before(Node* position);

  /// Removes the node and all within it. Its outputs must be unused. The memory stays with the
  /// graph, so stale pointers can be detected.
  void erase();

 private:
  friend Block;
  friend Graph;
  friend Value;

  void release_input(size_t index);
  void detach();

  std::vector<Value*> inputs_;
  std::vector<uint32_t> use_positions_;  ///< Where each input keeps its `Use`, to drop it at once.
  std::vector<Value*> outputs_;
  std::vector<Block*> blocks_;
  Block* owner_ = nullptr;
  Node* previous_ = nullptr;
  Node* next_ = nullptr;
};

/// A list of nodes with inputs and outputs: the body of a graph, a branch or a loop.
class Block {
 public:
  const std::vector<Value*>& inputs() const { return head_->outputs(); }
  const std::vector<Value*>& outputs() const { return tail_->inputs(); }

  /// The nodes as they are now, so that a loop over them may insert and erase.
  std::vector<Node*> nodes() const;

  /// The node whose outputs are the block's inputs, and the one whose inputs are its outputs.
  Node* head() const { return head_; }
  Node* tail() const { return tail_; }

  /// The node that holds the block; null for a graph's body.
  Node* owner() const { return owner_; }

  Node* append(Node* node) const { return node->insert_before(tail_); }
  void add_output(Value* value) const { tail_->add_input(value); }

  /// The nodes of this block and of all within it, each before those that it holds.
  std::vector<Node*> all_nodes() const;

 private:
  friend Graph;

  Node* head_ = nullptr;
  Node* tail_ = nullptr;
  Node* owner_ = nullptr;
};

/// A program. It owns its blocks, nodes and values, which stay where they are when it moves.
class Graph {
 public:
  Graph();
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;

  Graph clone() const;

  Block& body() const { return *body_; }
  const std::vector<Value*>& inputs() const { return body_->inputs(); }
  const std::vector<Value*>& outputs() const { return body_->outputs(); }
  std::vector<Node*> nodes() const { return body_->nodes(); }

  Value* add_input(Type type, std::string name = "");
  void add_output(Value* value) const { body_->add_output(value); }

  /// A node that is not yet in a block.
  Node* create(std::string_view kind, const std::vector<Value*>& inputs = {},
               const std::vector<Type>& output_types = {});
  Node* create_constant(Datum value);

  /// Adds an output to a node; on a block's `head()`, that is an input of the block.
  Value* add_result(Node* node, Type type, std::string name = "");
  Block* add_block(Node* node);

  /// Adds a copy of `node`, which is of another graph, to the end of `block`. `copies` has the copy
  /// of each value so far, and `missing` makes that of one which it lacks.
  using Copies = std::unordered_map<const Value*, Value*>;
  Node* append_copy(const Node& node, const Block& block, Copies& copies,
                    const std::function<Value*(const Value*)>& missing);

  /// One more than the greatest `Value::id()`.
  size_t value_count() const { return values_.size(); }

  /// The graph's text.
  std::string str() const;

  /// Throws `InvalidProgram` unless the graph is well formed.
  void lint() const;

 private:
  Block* create_block(Node* owner);

  std::deque<Value> values_;
  std::deque<Node> nodes_;
  std::deque<Block> blocks_;
  Block* body_;
};

/// Says where a node came from, as a suffix for a message; empty if that is not known.
std::string whereabouts(const Source& source);

}  // namespace fuseline
