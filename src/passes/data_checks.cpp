#include "passes/data_checks.h"

#include "fuseline/support/ranges.h"
#include "ops/control.h"
#include "ops/operator.h"
#include "passes/type_tracer.h"

namespace fuseline {
namespace {

class CheckFinder : public TypeTracer {
 public:
  /// Nothing if the types do not say enough.
  std::optional<Arg> argument_for(const Value* value) {
    if (value->constant()) return Arg::from(*value->constant(), *this);
    if (const std::optional<Sym> tensor = input(value->type)) return *tensor;
    if (value->type.is(Type::Kind::kInt)) return runtime_symbol(symbols_++);
    if (value->node()->kind != kListConstruct || value->type.element().is(Type::Kind::kList))
      return std::nullopt;
    std::vector<Arg> items;
    for (const Value* item : value->node()->inputs()) {
      const std::optional<Arg> known = argument_for(item);
      if (!known) return std::nullopt;
      items.push_back(*known);
    }
    return Arg::list(std::move(items));
  }

  std::vector<Arg> arguments;
  bool has_found = false;

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override {
    if (!primitive.may_fail(operands.size(), result.dtype)) return;
    const std::optional<Scalar>& divisor = operands.back().literal();
    const bool is_safe = primitive.kind == Primitive::Kind::kMap && divisor && divisor->real() != 0;
    has_found |= !is_safe && checks_arguments(primitive, arguments);
  }

 private:
  size_t symbols_ = 0;
};

/// Whether the memory that `write` changes is an input, a weight or shared with a block.
bool writes_outside(const Node& write) {
  const Node* source = &write;
  while (is_write(*source)) source = root_of(source->inputs()[0])->node();
  return source->owner() != write.owner() || source == write.owner()->head() ||
         source->kind == kConstant || source->kind == control::kEmpty;
}

}  // namespace

bool checks_arguments(const Primitive& primitive, const std::vector<Arg>& arguments) {
  const auto has_integers = [](const Arg& leaf) {
    return leaf.is<Sym>() && is_integer(leaf.tensor().dtype());
  };
  return !primitive.complaint.empty() ||
         any_of(arguments, [&](const Arg& argument) { return argument.any_leaf(has_integers); });
}

bool checks_data(const Node& node) {
  for (const Block* block : node.blocks()) {
    if (any_of(block->nodes(), [](const Node* inner) { return checks_data(*inner); })) return true;
  }
  const Operator* op = find_operator(node);
  if (!op || op->has(kMovesItems)) return false;
  if (op->has(kReadsType)) return node.find_attribute(kCheckAttribute) != nullptr;
  if (!any_of(node.inputs(), [](const Value* input) { return input->type.holds_tensor(); }))
    return false;

  CheckFinder finder;
  try {
    for (const Value* input : node.inputs()) {
      const std::optional<Arg> argument = finder.argument_for(input);
      if (!argument) return false;
      finder.arguments.push_back(*argument);
    }
    invoke(finder, node, finder.arguments);
  } catch (const Error&) {
    return finder.has_found;  // What has been found so far counts.
  }
  return finder.has_found;
}

void keep_unused_checks(const Graph& primitives, const std::vector<std::vector<Node*>>& checks) {
  if (checks.empty()) return;
  std::vector<bool> is_needed(primitives.value_count());
  for (const Value* output : primitives.outputs()) is_needed[output->id()] = true;
  const auto runs = [&](const Node* node) {
    return node->outputs().empty() || is_needed[node->output()->id()];
  };
  const std::vector<Node*> nodes = primitives.body().all_nodes();
  for (auto place = nodes.rbegin(); place != nodes.rend(); ++place) {
    const Node* node = *place;
    if (!runs(node) && is_write(*node) && writes_outside(*node))
      is_needed[node->output()->id()] = true;
    if (!runs(node)) continue;
    for (const Value* input : node->inputs()) is_needed[input->id()] = true;
  }

  for (const std::vector<Node*>& of_operator : checks) {
    if (any_of(of_operator, runs)) continue;
    for (Node* node : of_operator)
      node->attributes.push_back({std::string(kCheckAttribute), Datum(1)});
  }
}

}  // namespace fuseline
