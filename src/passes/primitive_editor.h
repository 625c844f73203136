#pragma once

#include <functional>
#include <set>

#include "ops/sym.h"

namespace fuseline {

/// Edits a graph of primitives in the notation of operators' bodies. What is made from weights
/// alone is computed at once, and becomes a weight.
class PrimitiveEditor : public Tracer {
 public:
  explicit PrimitiveEditor(Graph& graph);

  /// New nodes go before `node`, and take over its source.
  void move_to(Node* node) { position_ = node; }

  Sym read(Value* value);
  using Tracer::read;

  /// `value` is or views the result of a map, and `operand` broadcasts to that result. This gives
  /// the elements of `operand` that lie at the places of `value`, if they can be had as a view.
  /// A `window` on the same memory may take the place of `value`'s own.
  static std::optional<Sym> view_like(const Value* value, const Sym& operand,
                                      const std::optional<Layout>& window = {});

  /// `node` again, with its result in `layout`.
  Sym repeat(const Node& node, const Layout& layout);

  /// Whether `x` is a weight that nothing writes, or a view of one at constant sizes.
  static bool is_weight(const Sym& x);
  static Tensor elements_of(const Sym& weight);

  /// The weight `x`, for primitives that stay in the graph.
  Sym unfolded(const Sym& weight);

  /// Whether the memory of `value` is returned or written.
  bool is_exposed(const Value* value) const;
  bool is_written(const Value* value) const { return written_.contains(value); }

  /// Makes the users of `value`, which is no view, use `now`, which has its sizes in any layout.
  /// Those that depend on the old layout get a copy. Then erases `value`'s node.
  void replace(Value* value, const Sym& now);

  /// Makes the users of `view` use `now`, which has its sizes, and erases it.
  void redirect(Value* view, const Sym& now);

  Sym constant(const Tensor& tensor) override;

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override;

 private:
  Value* insert(Node* node) const;
  Value* value_of(const Sym& x);

  Graph& graph_;
  Node* position_ = nullptr;
  std::set<const Value*> written_;
};

/// Calls `rewrite` on each matmul and convolution, with the editor standing at it, and replaces
/// those for which it has a result. Returns whether there were any.
bool rewrite_gemms(Graph& graph,
                   const std::function<std::optional<Sym>(PrimitiveEditor&, const Node&)>& rewrite);

/// The one node that uses `value`, if it is used just once.
Node* sole_user(const Value* value);

}  // namespace fuseline
