#include "fuseline/minify/case.h"

#include "executor/overlap.h"
#include "fuseline/support/ranges.h"
#include "support/hash.h"

namespace fuseline::minify {
namespace {

using Kind = Type::Kind;

bool constructs(const Node& node) {
  return node.kind == kListConstruct || node.kind == "prim::TupleConstruct";
}

Type refitted_tensor(TensorType details, const Tensor& tensor) {
  if (!details.dtype_name.empty()) details.dtype_name = info(tensor.dtype()).ir_name;
  if (!details.sizes) return Type::tensor(details);

  const Dims& sizes = tensor.sizes();
  if (details.sizes->size() != sizes.size()) details.sizes = PartialShape(sizes.size(), 0);
  bool is_dynamic = false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    std::optional<IntExpr>& size = (*details.sizes)[dim];
    if (size && size->is_constant()) size = sizes[dim];
    is_dynamic |= !size || !size->is_constant();
  }
  if (is_dynamic) details.strides.reset();
  if (details.strides) details.strides.emplace(tensor.strides().begin(), tensor.strides().end());
  return Type::tensor(details);
}

}  // namespace

bool is_glue(const Node& node) {
  return (node.kind == kConstant || constructs(node)) && !node.output()->uses().empty();
}

bool is_weight(const Node& node) {
  return node.kind == kConstant && node.output()->constant() &&
         node.output()->constant()->is<Tensor>();
}

std::vector<const Node*> operators(const std::vector<Node*>& nodes) {
  std::vector<const Node*> found(nodes.begin(), nodes.end());
  std::erase_if(found, [](const Node* node) { return is_glue(*node); });
  return found;
}

std::vector<const Value*> unpacked(const std::vector<Value*>& values) {
  std::vector<const Value*> items;
  for (const Value* value : values) {
    const Node& node = *value->node();
    constructs(node) ? append(items, unpacked(node.inputs())) : items.push_back(value);
  }
  return items;
}

bool shares_memory(const std::vector<Datum>& data) {
  std::vector<Tensor> tensors;
  collect_tensors(Tuple{data}, tensors);
  int index = 0;
  return any_of(find_overlaps(mapped(tensors, [](const Tensor& tensor) { return &tensor; })),
                [&](const Placement& place) { return place.first != index++; });
}

bool has_blocks(const Graph& graph) {
  return any_of(graph.nodes(), [](const Node* node) { return !node->blocks().empty(); });
}

std::vector<Given> givens(const Case& example) {
  std::vector<Given> found;
  for (size_t index = 0; index < example.inputs.size(); ++index) {
    for_each_leaf(example.inputs[index], [&](const Datum& leaf, const std::string&) {
      found.push_back({example.graph.inputs()[index], leaf});
    });
  }
  for (const Node* node : example.graph.body().all_nodes()) {
    if (is_weight(*node)) found.push_back({node->output(), *node->output()->constant()});
  }
  return found;
}

void set_givens(Case& example, const std::vector<Datum>& leaves) {
  auto next = leaves.begin();
  for (size_t index = 0; index < example.inputs.size(); ++index) {
    Datum& input = example.inputs[index];
    input = map_leaves(input, [&](const Datum&) { return *next++; });
    Type& type = example.graph.inputs()[index]->type;
    type = refitted(type, input);
  }
  for (Node* node : example.graph.body().all_nodes()) {
    if (!is_weight(*node)) continue;
    for (Attribute& attribute : node->attributes) {
      if (attribute.name == "value") attribute.value = *next;
    }
    node->output()->type = refitted(node->output()->type, *next++);
  }
}

Type refitted(const Type& type, const Datum& contents) {
  if (type.is(Kind::kTensor) && contents.is<Tensor>())
    return refitted_tensor(type.details(), contents.as<Tensor>());
  if (type.is(Kind::kOptional)) return Type::optional(refitted(type.element(), contents));
  if (type.is(Kind::kList)) return type.erased();
  const std::vector<Datum>* items = contents.items();
  if (!type.is(Kind::kTuple) || !items || items->size() != type.elements().size()) return type;

  auto item = items->begin();
  return Type::tuple(
      mapped(type.elements(), [&](const Type& part) { return refitted(part, *item++); }));
}

Size Size::of(const Graph& graph) {
  Size size{.outputs = unpacked(graph.outputs()).size(), .inputs = graph.inputs().size()};
  for (const Node* node : graph.body().all_nodes()) {
    size.operators += !is_glue(*node);
    size.weights += is_weight(*node);
    size.outputs += node->blocks().empty() ? 0 : node->outputs().size();
    // Returning a result is simpler than leaving it dead.
    const auto is_dead = [](const Value* value) { return value->uses().empty(); };
    const bool is_in_body = !node->owner()->owner() && !node->outputs().empty();
    size.outputs += is_in_body && all_of(node->outputs(), is_dead) ? 2 : 0;
    size.nodes += node->kind != kConstant;
  }
  return size;
}

size_t fingerprint(const Case& example) {
  const std::hash<std::string_view> hash_bytes;
  size_t seed = hash_bytes(example.graph.str());
  for (const auto& [holder, leaf] : givens(example)) {
    if (!leaf.is<Tensor>()) {
      seed = hash_combine(seed, leaf.hash());
      continue;
    }
    const auto& tensor = leaf.as<Tensor>();
    for (const int64_t size : tensor.sizes()) seed = hash_combine(seed, size);
    for (const int64_t stride : tensor.strides()) seed = hash_combine(seed, stride);
    const size_t bytes = tensor.span() * size_of(tensor.dtype());
    seed = hash_combine(seed, hash_bytes({static_cast<const char*>(tensor.data()), bytes}));
  }
  return seed;
}

}  // namespace fuseline::minify
