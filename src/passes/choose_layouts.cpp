#include <algorithm>
#include <map>
#include <numeric>

#include "fuseline/support/ranges.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"
#include "tensor/guards.h"

namespace fuseline::passes {
namespace {

/// With fewer channels, as in an image, testing each tap for the border costs more than a padded
/// copy, in which a whole row of taps is one run of memory.
constexpr int64_t kLeastUnpaddedChannels = 8;

class LayoutChooser {
 public:
  explicit LayoutChooser(Graph& graph) : editor_(graph) {}

  void visit(Node* node) {
    if (node->kind == kView || node->kind == kConstant) return;
    editor_.move_to(node);
    const Primitive primitive = Primitive::of(*node);
    if (primitive.kind == Primitive::Kind::kConvolution) return visit_convolution(*node, primitive);
    using enum Primitive::Kind;
    const bool keeps_layout = contains(std::array{kMatmul, kWrite, kRotate}, primitive.kind);
    if (!keeps_layout && !editor_.is_exposed(node->output())) follow_operands(*node, primitive);
  }

  bool changed() const { return !channels_.empty(); }

 private:
  void replace(const Node& node, const Sym& now, const IntExpr& channels) {
    channels_[now.storage().value] = estimate(channels);
    editor_.replace(node.output(), now);
  }

  Sym channels_last(const Sym& x) { return x.copy(x.dtype(), Layout::channels_last(x.sizes())); }

  void visit_convolution(const Node& node, Primitive primitive) {
    Sym x = editor_.read(node.inputs()[0]);
    Sym weight = editor_.read(node.inputs()[1]);
    const Layout layout = Layout::channels_last(layout_of(*node.output()).sizes);
    const IntExpr channels = x.size(1);

    if (estimate(channels) < kLeastUnpaddedChannels) {
      x = channels_last(take_padding(x, primitive.window, 0));
    } else if (x.layout().strides[1] != 1) {
      x = channels_last(x);
    }

    if (!is_packable(node.inputs()[1])) {
      Dims order(weight.rank());
      std::iota(order.begin(), order.end() - 2, 2);
      order.end()[-2] = 1;
      weight = (PrimitiveEditor::is_weight(weight) ? editor_.unfolded(weight) : weight)
                   .copy(weight.dtype(), Layout::dense(weight.sizes(), order));
    }
    // A convolution of a weight stays one, since the interpreter would take long over it.
    if (PrimitiveEditor::is_weight(x)) x = editor_.unfolded(x);
    replace(node, editor_.emit(primitive, {x, weight}, dtype_of(*node.output()), layout),
            layout.sizes[1]);
  }

  /// Whether the back end takes the weight in any layout: a constant, perhaps with a folded norm.
  bool is_packable(Value* weight) {
    const auto is_weight = [&](Value* value) {
      return PrimitiveEditor::is_weight(editor_.read(value));
    };
    return is_weight(weight) ||
           (is_scaled_by_row(*weight->node()) && all_of(weight->node()->inputs(), is_weight));
  }

  /// The dimensions of `operand` that walk within the channels of a value that was moved.
  Dims channel_dims(const Value* operand, int64_t rank) const {
    const auto moved = channels_.find(root_of(operand));
    const Layout layout = layout_of(*operand);
    Dims dims;
    for (int64_t dim = 0; moved != channels_.end() && dim < std::min(rank, layout.rank()); ++dim) {
      const int64_t stride = std::abs(estimate(layout.strides[dim]));
      if (layout.sizes[dim] != 1 && stride > 0 && stride < moved->second) dims.push_back(dim);
    }
    return dims;
  }

  /// The channels go innermost, and the other dimensions keep their order, so most views still
  /// work.
  void follow_operands(const Node& node, const Primitive& primitive) {
    const Layout layout = layout_of(*node.output());
    Dims inner;
    for (const Value* operand : node.inputs()) {
      if (inner.empty()) inner = channel_dims(operand, layout.rank());
      if (primitive.kind == Primitive::Kind::kGather) break;
    }
    if (inner.empty() || layout.is_surely_empty()) return;

    const Dims before = layout.dense_order().value();
    Dims order;
    for (const bool is_inner : {false, true}) {
      std::copy_if(before.begin(), before.end(), std::back_inserter(order),
                   [&](int64_t dim) { return contains(inner, dim) == is_inner; });
    }
    if (order == before) return;
    replace(node, editor_.repeat(node, Layout::dense(layout.sizes, order)),
            product(mapped(inner, [&](int64_t dim) { return layout.sizes[dim]; })));
  }

  PrimitiveEditor editor_;

  /// For each value that was given another layout, the elements that its channels take up.
  std::map<const Value*, int64_t> channels_;
};

}  // namespace

bool choose_layouts(Graph& graph) {
  LayoutChooser chooser(graph);
  for (Node* node : graph.nodes()) {
    if (node->owner()) chooser.visit(node);
  }
  if (!chooser.changed()) return false;

  // Convolutions of one input each made their own copy of it.
  cse(graph);
  dce(graph);
  return true;
}

}  // namespace fuseline::passes
