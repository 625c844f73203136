#include "minify/rewrite.h"

#include "fuseline/support/ranges.h"

namespace fuseline::minify {
namespace {

/// The dynamic size among the graph's inputs that is now `extent` or a factor of it: a name or `*`.
std::optional<std::optional<IntExpr>> dynamic_size_like(const Case& example, int64_t extent) {
  std::optional<std::optional<IntExpr>> found;
  for (size_t index = 0; index < example.inputs.size(); ++index) {
    const auto& sizes = example.graph.inputs()[index]->type.details().sizes;
    for (size_t dim = 0; sizes && dim < sizes->size(); ++dim) {
      const std::optional<IntExpr>& size = (*sizes)[dim];
      if (size && size->is_constant()) continue;
      const int64_t actual = example.inputs[index].as<Tensor>().sizes()[dim];
      if (actual == extent && size && size->atom()) return size;
      if (actual == extent || (actual > 1 && extent % actual == 0)) found.emplace();
    }
  }
  return found;
}

/// A failure may need a size to be dynamic, so a new input keeps those dynamic that seem to follow
/// one.
Type input_type(const Case& example, const Type& declared, const Tensor& tensor) {
  TensorType details = Type::of(tensor).details();
  const std::optional<PartialShape>& known = declared.details().sizes;
  for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
    const bool is_declared = known && dim < known->size();
    if (is_declared && (*known)[dim] && (*known)[dim]->is_constant()) continue;
    if (const auto size = dynamic_size_like(example, tensor.sizes()[dim])) {
      (*details.sizes)[dim] = *size;
      details.strides.reset();
    }
  }
  return Type::tensor(details);
}

class RewriteCopier {
 public:
  explicit RewriteCopier(const Rewrite& rewrite)
      : rewrite_(rewrite),
        base_(rewrite.base),
        is_live_(base_.graph.value_count()),
        copies_(base_.graph.value_count()),
        has_shared_inputs_(shares_memory(base_.inputs)) {}

  Case run() {
    for (const Value* output : rewrite_.outputs) mark(output);
    select(base_.graph.body());

    Graph& graph = copy_.graph;
    for (size_t index = 0; index < base_.inputs.size(); ++index) {
      const Value* input = base_.graph.inputs()[index];
      const bool stays_unused = input->uses().empty() && !rewrite_.dropped.contains(input);
      if (!is_live_[input->id()] && !stays_unused) continue;
      unread_inputs_[input] = copy_.inputs.size();
      copies_[input->id()] = graph.add_input(input->type, input->name);
      copy_.inputs.push_back(base_.inputs[index]);
    }
    front_ = graph.body().append(graph.create("minify::front"));
    copy_nodes(base_.graph.body(), graph.body());
    for (const Value* output : rewrite_.outputs) graph.add_output(read(output, nullptr));
    front_->erase();
    return std::move(copy_);
  }

 private:
  const Value* resolve(const Value* value) const {
    while (rewrite_.forwarded.contains(value)) value = rewrite_.forwarded.at(value);
    return value;
  }

  void mark(const Value* value) {
    value = resolve(value);
    if (!rewrite_.fixed.contains(value)) is_live_[value->id()] = true;
  }

  /// `values`, whose last ones stand for the results of `node`, without those that are dropped.
  std::vector<Value*> remaining(const Node& node, const std::vector<Value*>& values) const {
    if (node.kind != kIf && node.kind != kLoop) return values;
    std::vector<Value*> left = values;
    for (size_t back = node.outputs().size(); back > 0; --back) {
      if (rewrite_.dropped.contains(node.outputs().end()[-back])) left.erase(left.end() - back);
    }
    return left;
  }

  /// The inputs of a node or of its blocks that stay. Only a loop pairs those with its results.
  std::vector<Value*> carried(const Node& node, const std::vector<Value*>& values) const {
    return node.kind == kLoop ? remaining(node, values) : values;
  }

  std::optional<Datum> contents(const Value* value) const {
    if (rewrite_.fixed.contains(value)) return rewrite_.fixed.at(value);
    if (value->constant()) return *value->constant();
    const std::optional<Datum>& seen = base_.trace().contents[value->id()];
    return seen ? seen : made_up(value->type);
  }

  bool stays(const Node& node) const {
    const bool is_removed = rewrite_.removed.contains(&node);
    if (!is_removed && (is_unused(node) || (!rewrite_.sweeps && !is_glue(node)))) return true;
    return any_of(node.outputs(), [&](const Value* output) {
      return is_live_[output->id()] && !(is_removed && contents(output));
    });
  }

  void select(const Block& block) {
    const std::vector<Node*> nodes = block.nodes();
    for (auto place = nodes.rbegin(); place != nodes.rend(); ++place) {
      const Node& node = **place;
      if (rewrite_.inlined.contains(&node)) {
        select(*rewrite_.inlined.at(&node));
      } else if (stays(node)) {
        kept_.insert(&node);
        for (const Block* inner : node.blocks()) {
          for (const Value* output : remaining(node, inner->outputs())) mark(output);
          select(*inner);
        }
        for (const Value* input : carried(node, node.inputs())) mark(input);
      }
    }
  }

  void define(const std::vector<Value*>& values, Node* copy) {
    for (const Value* value : values)
      copies_[value->id()] = copy_.graph.add_result(copy, value->type, value->name);
  }

  void copy_nodes(const Block& from, Block& to) {
    for (const Node* node : from.nodes()) {
      if (rewrite_.inlined.contains(node)) copy_nodes(*rewrite_.inlined.at(node), to);
      if (!kept_.contains(node)) continue;
      Node* copy = to.append(copy_.graph.create(node->kind));
      copy->attributes = node->attributes;
      copy->source = node->source;
      for (const Value* input : carried(*node, node->inputs())) copy->add_input(read(input, node));
      for (const Block* inner : node->blocks()) {
        Block& block = *copy_.graph.add_block(copy);
        define(carried(*node, inner->inputs()), block.head());
        copy_nodes(*inner, block);
        for (const Value* output : remaining(*node, inner->outputs()))
          block.add_output(read(output, nullptr));
      }
      define(remaining(*node, node->outputs()), copy);
    }
  }

  /// What `reader` saw of `value`, if that was written since it was made.
  const Datum* rewritten(const Value* value, const Node* reader) const {
    const auto& all = base_.trace().rewritten;
    const auto found = all.find({reader, value});
    return found == all.end() || rewrite_.fixed.contains(value) ? nullptr : &found->second;
  }

  /// The first node that is left to read an input gets what the nodes that are gone wrote to it.
  void catch_up(const Value* input, size_t index, const Node* reader) {
    const auto is_gone = [&](const Use& use) { return rewrite_.removed.contains(use.user); };
    if (has_shared_inputs_ || !any_of(input->uses(), is_gone)) return;
    if (const Datum* seen = rewritten(input, reader)) {
      copy_.inputs[index] = *seen;
      copies_[input->id()]->type = refitted(input->type, *seen);
    }
  }

  Value* read(const Value* value, const Node* reader) {
    value = resolve(value);
    if (const auto input = unread_inputs_.extract(value)) catch_up(value, input.mapped(), reader);
    if (!copies_[value->id()]) {
      const Datum* seen = rewritten(value, reader);
      copies_[value->id()] = supply(seen ? *seen : contents(value).value(), *value);
    }
    return copies_[value->id()];
  }

  /// Each tensor gets an input and memory of its own, even if it equals another.
  Value* supply(const Datum& datum, const Value& original) {
    Graph& graph = copy_.graph;
    if (datum.is<Tensor>()) {
      const auto& tensor = datum.as<Tensor>();
      const Dims& sizes = tensor.sizes();
      const Tensor own = base_.host.crop(tensor, Dims(sizes.size()), sizes, /*is_shared=*/false);
      copy_.inputs.emplace_back(own);
      return graph.add_input(input_type(base_, original.type, own), original.name);
    }
    Node* node = nullptr;
    std::vector<Tensor> tensors;
    collect_tensors(datum, tensors);
    if (tensors.empty()) {
      node = graph.create_constant(datum);
    } else {
      node = graph.create(
          datum.is<List>() ? kListConstruct : "prim::TupleConstruct",
          mapped(*datum.items(), [&](const Datum& item) { return supply(item, original); }),
          {Type::of(datum).erased()});
    }
    const bool is_empty_list = datum.is<List>() && datum.items()->empty();
    if (is_empty_list && original.type.is(Type::Kind::kList)) node->output()->type = original.type;
    return node->insert_before(front_)->output();
  }

  const Rewrite& rewrite_;
  const Subject& base_;
  std::vector<bool> is_live_;
  std::unordered_set<const Node*> kept_;

  Case copy_;
  std::vector<Value*> copies_;
  std::unordered_map<const Value*, size_t> unread_inputs_;
  const bool has_shared_inputs_;
  Node* front_ = nullptr;  ///< New constants go before it, where every block sees them.
};

}  // namespace

bool is_unused(const Node& node) {
  return all_of(node.outputs(), [](const Value* output) { return output->uses().empty(); });
}

Candidate Rewrite::apply() const {
  const Case copy = RewriteCopier(*this).run();
  if (!(Size::of(copy.graph) < base.size)) return nullptr;

  // Straight-line code whose values are all as they were needs no trial.
  const bool is_safe = forwarded.empty() && !has_blocks(base.graph);
  return is_safe ? verified(copy, base.host) : validated(copy, base);
}

}  // namespace fuseline::minify
