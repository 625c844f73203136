#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"

namespace fuseline::passes {

/// The nodes that specialisation leaves, and the value among them of all that is not constant.
/// Containers have none: they exist only in the specialiser, and are built wherever one is needed.
class Residual {
 public:
  /// What is known within one block.
  struct Scope {
    struct Entry {
      Value* value;
      Arg leaf;                ///< Keeps the key's address taken.
      bool is_shared = false;  ///< A tensor that may also be known as another.
    };

    Block* block;
    Scope* outer = nullptr;
    std::unordered_map<const void*, Entry> objects;
    std::map<IntExpr, Value*, IntExpr::Order> integers;
  };

  /// Makes a block the place for new nodes, while it lives.
  class Within {
   public:
    Within(Residual& residual, Scope& scope);
    Within(const Within&) = delete;
    Within& operator=(const Within&) = delete;
    ~Within() { residual_.scope_ = residual_.scope_->outer; }

   private:
    Residual& residual_;
  };

  /// Adds to the end of `graph`.
  explicit Residual(Graph& graph) : graph_(graph), root_{&graph.body()} {}

  Graph& graph() const { return graph_; }
  const Scope* scope() const { return scope_; }
  bool is_conditional() const { return scope_ != &root_; }

  /// If set, new nodes go before this one, and not to the end of the present block.
  Node* position = nullptr;

  /// A new node like `model`, without outputs or blocks.
  Node* copy(const Node& model, const std::vector<Value*>& inputs) const;
  Node* add(std::string_view kind, const std::vector<Value*>& inputs,
            const std::vector<Type>& types) const;

  /// Records that `value` holds `known`. It takes apart what has leaves that are new.
  void bind(const Arg& known, Value* value);

  /// Whether each leaf is a constant, or has a value that is visible here.
  bool has(const Arg& known) const;

  /// A value that holds `known`. A container is new, and a constant unless it `will_be_written`.
  Value* value_of(const Arg& known, const Type& declared, bool will_be_written = false);

  /// The entry of a tensor, and whether that is of the present block.
  std::pair<Scope::Entry*, bool> entry_of(const Arg& tensor) const;

 private:
  Node* place(Node* node) const;
  Value* find(const Arg& leaf) const;

  Graph& graph_;
  Scope root_;
  Scope* scope_ = &root_;
};

}  // namespace fuseline::passes
