#include "passes/slice_batches.h"

#include <unordered_map>
#include <unordered_set>

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/primitive.h"
#include "tensor/guards.h"

namespace fuseline::passes {
namespace {

bool is_convolution(const Node& node) { return is_kind(node, Primitive::Kind::kConvolution); }
bool is_gemm(const Node& node) {
  return is_convolution(node) || is_kind(node, Primitive::Kind::kMatmul);
}

int64_t bytes_of(const Value* value) {
  return estimate(layout_of(*value).numel()) * size_of(dtype_of(*value));
}

int64_t traffic(const Node& gemm) { return bytes_of(gemm.inputs()[0]) + bytes_of(gemm.output()); }

/// Whether the input and the result of a GEMM, for the whole batch, are worth cutting into slices.
bool gains(const Node& gemm, int64_t slice_bytes) { return traffic(gemm) > 2 * slice_bytes; }

/// Whether each image needs all of this operand.
bool is_shared(const Node& node, size_t operand) {
  const int64_t rank = layout_of(*node.inputs()[operand]).rank();
  return rank == 0 || (operand >= 1 && is_gemm(node) && (is_convolution(node) || rank == 2));
}

/// Layers that keep the images apart, from a convolution that gains to the last GEMM that does.
class Layers {
 public:
  Layers(const std::vector<Node*>& nodes, size_t first, int64_t slice_bytes)
      : slice_bytes_(slice_bytes), batch_(layout_of(*nodes[first]->output()).sizes[0]) {
    const auto follows = [&](const Value* operand) { return is_inside(operand); };
    int64_t images = estimate(batch_);
    size_t kept = 0;
    bool is_gaining = false;
    for (size_t index = first; index < nodes.size(); ++index) {
      Node* node = nodes[index];
      if (node->kind == kView || (!is_convolution(*node) && !any_of(node->inputs(), follows)))
        continue;
      if (!keeps_images_apart(*node)) break;
      if (is_gemm(*node)) {
        images = std::min(images, images_that_fit(*node));
        if (has_heavy_weights(*node, images)) break;
        is_gaining = gains(*node, slice_bytes);
        gaining_ += is_gaining;
      }
      nodes_.push_back(node);
      inside_.insert(node->output());
      if (!is_gaining) continue;
      kept = nodes_.size();
      images_ = images;
      end = index + 1;
    }
    for (; nodes_.size() > kept; nodes_.pop_back()) inside_.erase(nodes_.back()->output());
  }

  /// One GEMM alone passes nothing on through the cache.
  bool are_worth_slicing() const {
    return gaining_ > 1 && images_ < estimate(batch_) && (batch_.is_constant() || images_ == 1);
  }

  void put_in_loop(Graph& graph, size_t number) {
    const IntExpr trips = floor_div(batch_, images_);
    counter_ = runtime_symbol(number, trips);
    Node* loop = graph.create(control::kLoop)->insert_before(nodes_.back());
    loop->attributes = {{"counter", counter_}, {"trips", trips}};
    body_ = graph.add_block(loop);

    std::vector<std::pair<Value*, Value*>> results;
    for (const Node* node : nodes_) {
      std::vector<Value*> operands;
      for (Value* operand : node->inputs()) {
        operands.push_back(is_shared(*node, operands.size()) ? shared(graph, operand)
                                                             : slice_of(graph, operand));
      }
      Value* whole = node->output();
      Value* part = repeat(graph, *node, operands,
                           Type::tensor(dtype_of(*whole), narrowed(layout_of(*whole))));
      slices_[whole] = part;
      if (!is_needed_outside(whole)) continue;
      Value* memory =
          graph.create(control::kEmpty, {}, {whole->type})->insert_before(nodes_[0])->output();
      Node* write = body_->append(graph.create(Primitive{Primitive::Kind::kWrite}.node_kind(),
                                               {slice_of(graph, memory), part}, {whole->type}));
      write->attributes = Primitive{Primitive::Kind::kWrite}.attributes();
      write->source = node->source;
      results.emplace_back(whole, memory);
    }
    for (const auto& [whole, memory] : results) whole->replace_all_uses_with(memory);
  }

  size_t end = 0;  ///< The place after the last of the nodes.

 private:
  bool is_inside(const Value* value) const { return inside_.contains(root_of(value)); }

  int64_t images_that_fit(const Node& gemm) const {
    const int64_t batch = estimate(batch_);
    int64_t images = std::clamp<int64_t>(slice_bytes_ / (traffic(gemm) / batch + 1), 1, batch);
    while (batch % images != 0) --images;
    return images;
  }

  /// Each slice reads the weights anew.
  bool has_heavy_weights(const Node& gemm, int64_t images) const {
    const Value* weights = gemm.inputs()[1];
    return !is_inside(weights) &&
           bytes_of(root_of(weights)) >
               std::max(traffic(gemm) / estimate(batch_) * images, slice_bytes_ / 8);
  }

  /// How far apart the images lie, if the first dimension counts them, perhaps with rows of each.
  std::optional<IntExpr> image_stride(const Layout& layout) const {
    if (layout.rank() == 0 || floor_mod(layout.sizes[0], batch_) != 0) return std::nullopt;
    return floor_div(layout.sizes[0], batch_) * layout.strides[0];
  }

  bool keeps_images_apart(const Node& node) const {
    const Primitive primitive = Primitive::of(node);
    const Layout layout = layout_of(*node.output());
    const std::optional<IntExpr> stride = image_stride(layout);
    if (primitive.kind == Primitive::Kind::kGather || contains(primitive.dims, 0) || !stride ||
        *stride * batch_ != layout.numel())
      return false;
    for (size_t index = 0; index < node.inputs().size(); ++index) {
      const Value* operand = node.inputs()[index];
      if (!is_inside(operand)) continue;
      if (is_shared(node, index) ||
          image_stride(layout_of(*operand)) != image_stride(layout_of(*root_of(operand))))
        return false;
    }
    return true;
  }

  bool is_needed_outside(const Value* value) const {
    return any_of(value->uses(), [&](const Use& use) {
      const Node& user = *use.user;
      if (user.kind == kView) return is_needed_outside(user.output());
      return user.outputs().empty() || !inside_.contains(user.output());
    });
  }

  Layout narrowed(Layout layout) const {
    layout.sizes[0] = floor_div(layout.sizes[0], batch_) * images_;
    return layout;
  }

  Value* repeat(Graph& graph, const Node& node, const std::vector<Value*>& operands, Type type) {
    Node* copy = body_->append(graph.create(node.kind, operands, {std::move(type)}));
    copy->attributes = node.attributes;
    copy->source = node.source;
    return copy->output();
  }

  Value* slice_of(Graph& graph, Value* operand) {
    Value* root = operand->node()->kind == kView ? operand->node()->inputs()[0] : operand;
    Layout layout = narrowed(layout_of(*operand));
    if (inside_.contains(root)) {
      root = slices_.at(root);
    } else {
      layout.offset += counter_ * layout.sizes[0] * layout.strides[0];
    }
    return layout == layout_of(*root) ? root
                                      : body_->append(create_view(graph, root, layout))->output();
  }

  /// Scaled or joined weights must stay beside their GEMM, to be packed with it.
  Value* shared(Graph& graph, Value* operand) {
    const Node& node = *operand->node();
    const bool is_of_weights =
        node.kind != kView && !node.inputs().empty() &&
        all_of(node.inputs(), [](const Value* input) { return root_of(input)->constant(); });
    return is_of_weights ? repeat(graph, node, node.inputs(), operand->type) : operand;
  }

  int64_t slice_bytes_;
  IntExpr batch_;
  int64_t images_ = 1;  ///< In a slice.
  int gaining_ = 0;
  std::vector<Node*> nodes_;
  std::unordered_set<const Value*> inside_;

  IntExpr counter_;
  Block* body_ = nullptr;
  std::unordered_map<const Value*, Value*> slices_;
};

void erase_unused(const Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!(*node)->outputs().empty() && (*node)->output()->uses().empty()) (*node)->erase();
  }
}

}  // namespace

bool slice_batches(Graph& primitives, const backend::Caches& caches) {
  // A slice changes how rows fall into tiles, so its size must not depend on the cores.
  const int64_t slice_bytes = std::max(caches.l2_bytes, caches.l3_bytes / 16);
  const std::vector<Node*> nodes = primitives.nodes();
  if (control::has_control(primitives) ||
      any_of(nodes, [](const Node* node) { return is_write(*node); }))
    return false;
  size_t loops = 0;
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node& node = *nodes[index];
    if (!is_convolution(node) || !gains(node, slice_bytes) ||
        estimate(layout_of(*node.output()).sizes[0]) < 2)
      continue;
    Layers layers(nodes, index, slice_bytes);
    if (layers.are_worth_slicing()) layers.put_in_loop(primitives, loops++);
    index = std::max(index + 1, layers.end) - 1;
  }
  if (loops > 0) erase_unused(primitives);
  return loops > 0;
}

}  // namespace fuseline::passes
