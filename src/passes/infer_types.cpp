#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "passes/alias_analysis.h"
#include "passes/identity.h"
#include "passes/node_builder.h"
#include "passes/replace.h"
#include "passes/type_tracer.h"

namespace fuseline::passes {
namespace {

using enum AliasAnalysis::Change;

class Inference {
 public:
  explicit Inference(Graph& graph) : graph_(graph), aliases_(graph) {}

  bool run() {
    for (const Value* input : graph_.inputs()) remember(input, from_type(input->type));
    for (const Node* node : graph_.nodes()) {
      // What follows a failed assertion never runs, and need not make sense for these types.
      if (node->kind == "aten::_assert_scalar" && !node->inputs().empty() &&
          is_constant(node->inputs()[0], false))
        break;
      const std::optional<std::vector<Arg>> results = infer(*node);
      for (size_t index = 0; results && index < results->size(); ++index) {
        annotate(node->outputs()[index], (*results)[index]);
      }
    }
    return changed_;
  }

 private:
  std::optional<Arg> from_type(const Type& type) {
    if (type.is(Type::Kind::kFloat)) return Real{0, tracer_.input(DType::kFloat64, {}), 1};
    const std::optional<Sym> tensor = tracer_.input(type);
    return tensor ? std::optional<Arg>(*tensor) : std::nullopt;
  }

  void remember(const Value* value, std::optional<Arg> known) {
    known_.resize(graph_.value_count());
    known_[value->id()] = std::move(known);
  }

  std::optional<std::vector<Arg>> infer(const Node& node) {
    if (!node.blocks().empty() || node.outputs().empty() || node.kind == kUninitialized ||
        compares_tensors(node))
      return std::nullopt;
    // An earlier call may have left a constant with other sizes.
    if (node.kind == kConstant && aliases_.may_be_resized(node.output())) return std::nullopt;
    if (node.kind == kConstant && !node.output()->constant()) {
      remember(node.output(), from_type(node.output()->type));
      return std::nullopt;
    }
    std::vector<Arg> inputs;
    for (const Value* input : node.inputs()) {
      if (input->id() >= known_.size() || !known_[input->id()]) return std::nullopt;
      if (aliases_.may_change_between(input, kResize, input, node)) return std::nullopt;
      inputs.push_back(*known_[input->id()]);
    }
    try {
      return invoke(tracer_, node, std::move(inputs));
    } catch (const Unsupported&) {
      return std::nullopt;
    } catch (const ExecutionError&) {
      return std::nullopt;  // It is for the run to raise.
    }
  }

  /// A type holds for all of a value's life, so it omits sizes that may change in place.
  Type lasting_type(const Value* value, const Arg& result) const {
    Type type = result.type();
    if (!aliases_.may_change_later(value, kResize)) return type;
    if (!type.is(Type::Kind::kTensor)) return value->type.erased();
    return Type::tensor({.dtype_name = type.details().dtype_name, .device = type.details().device});
  }

  void annotate(Value* value, const Arg& result) {
    const Node* node = value->node();
    remember(value, result);
    if (node->kind == kConstant) return;

    if (result.is_constant() && !value->uses().empty() && !aliases_.may_be_written(value)) {
      const Use use = value->uses().front();
      replace_by_constant(graph_, value, result.constant());
      remember(use.user->inputs()[use.index], result);
      changed_ = true;
    } else if (!result.is_sequence() || value->type.is(Type::Kind::kUntyped)) {
      const Type type = lasting_type(value, result);
      changed_ |= value->type != type;
      value->type = type;
    }
  }

  Graph& graph_;
  AliasAnalysis aliases_;
  TypeTracer tracer_;
  std::vector<std::optional<Arg>> known_;
  bool changed_ = false;
};

}  // namespace

bool infer_types(Graph& graph) { return Inference(graph).run(); }

}  // namespace fuseline::passes
