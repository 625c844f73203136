#include "ops/operator.h"
#include "passes/alias_analysis.h"
#include "passes/passes.h"
#include "passes/replace.h"
#include "passes/type_tracer.h"
#include "support/ranges.h"

namespace fuseline::passes {
namespace {

class Inference {
 public:
  explicit Inference(Graph& graph) : graph_(graph), aliases_(graph) {}

  bool run() {
    for (const Value* input : graph_.inputs()) remember(input, from_type(input->type));
    for (const Node* node : graph_.nodes()) {
      const std::optional<std::vector<Arg>> results = infer(*node);
      for (size_t index = 0; results && index < results->size(); ++index) {
        annotate(node->outputs()[index], (*results)[index]);
      }
    }
    return changed_;
  }

 private:
  std::optional<Arg> from_type(const Type& type) {
    if (type.is(Type::Kind::kFloat)) return Real{0, tracer_.input(DType::kFloat64, {})};
    const TensorType& details = type.details();
    const std::optional<DType> dtype = details.dtype();
    const std::optional<Layout> layout = details.layout();
    if (!dtype || !layout || !(details.device.empty() || details.device == "cpu"))
      return std::nullopt;
    check_sizes(layout->sizes);
    return tracer_.input(*dtype, *layout);
  }

  void remember(const Value* value, std::optional<Arg> known) {
    known_.resize(graph_.value_count());
    if (!aliases_.may_be_resized(value)) known_[value->id()] = std::move(known);
  }

  std::optional<std::vector<Arg>> infer(const Node& node) {
    if (!node.blocks().empty()) return std::nullopt;
    if (node.kind == kConstant && !node.output()->constant()) {
      remember(node.output(), from_type(node.output()->type));
      return std::nullopt;
    }
    std::vector<Arg> inputs;
    for (const Value* input : node.inputs()) {
      if (input->id() >= known_.size() || !known_[input->id()]) return std::nullopt;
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

  void annotate(Value* value, const Arg& result) {
    if (aliases_.may_be_resized(value)) return;
    const Node* node = value->node();
    remember(value, result);
    if (node->kind == kConstant) return;

    if (result.is_constant() && !value->uses().empty() && !aliases_.may_be_written(value)) {
      const Use use = value->uses().front();
      replace_by_constant(graph_, value, result.constant());
      remember(use.user->inputs()[use.index], result);
      changed_ = true;
    } else if (!result.is_sequence() || value->type.is(Type::Kind::kUntyped)) {
      const Type type = result.type();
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
