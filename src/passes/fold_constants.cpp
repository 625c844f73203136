#include <unordered_map>

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "interp/evaluator.h"
#include "ops/operator.h"
#include "passes/alias_analysis.h"
#include "passes/quantized_matrix.h"
#include "passes/replace.h"
#include "passes/type_tracer.h"
#include "tensor/mapped_file.h"

namespace fuseline::passes {
namespace {

/// A result may be larger than what it is made from by this many elements. Beyond that, a kernel
/// computes it faster than it could read it.
constexpr int64_t kFreeElements = 1 << 14;

/// Nor may it have many more bytes, so that stored weights are never widened.
constexpr int64_t kFreeBytes = 8 * kFreeElements;

std::vector<Arg> invoke_on(Tracer& tracer, const Node& node, const std::vector<Datum>& inputs) {
  return invoke(tracer, node,
                mapped(inputs, [&](const Datum& input) { return Arg::from(input, tracer); }));
}

std::optional<std::vector<Datum>> evaluate_node(const Node& node,
                                                const std::vector<Datum>& inputs) {
  std::vector<Tensor> tensors;
  collect_tensors(Tuple{inputs}, tensors);
  int64_t allowed_elements = kFreeElements;
  int64_t allowed_bytes = kFreeBytes;
  for (const Tensor& tensor : tensors) {
    const int64_t stored = std::min(tensor.numel(), tensor.span());
    allowed_elements += stored;
    allowed_bytes += stored * size_of(tensor.dtype());
  }
  if (any_of(tensors, is_quantized_matrix)) allowed_bytes -= kFreeBytes;

  try {
    TypeTracer types;
    try {
      for (const Arg& result : invoke_on(types, node, inputs)) {
        // A file cannot say that a weight is the conjugate of its memory.
        if (result.is<Sym>() && result.tensor().is_conjugate()) return std::nullopt;
        // A mere view has taken no primitive, so it counts as nothing.
        if (result.is<Sym>() &&
            std::min(estimate(result.tensor().layout().numel()), types.largest) *
                    size_of(result.tensor().dtype()) >
                allowed_bytes)
          return std::nullopt;
      }
    } catch (const Undecided&) {
      types.largest = 0;  // It reads an element.
    }
    if (types.largest > allowed_elements) return std::nullopt;
    interp::Evaluator evaluator;
    const std::vector<Arg> results = invoke_on(evaluator, node, inputs);
    for (const Tensor& tensor : tensors) release_pages(tensor);
    return mapped(results, interp::Evaluator::datum_of);
  } catch (const Error&) {
    return std::nullopt;  // The node may never run; if it does, it raises the error then.
  }
}

}  // namespace

bool fold_constants(Graph& graph) {
  AliasAnalysis aliases(graph);
  bool changed = false;

  // The text has no form for a list of tensors, so those stay as nodes and are known here.
  std::unordered_map<const Value*, Datum> containers;
  for (Node* node : graph.body().all_nodes()) {
    if (node->kind == kConstant || node->kind == kUninitialized) continue;
    std::vector<Datum> inputs;
    for (const Value* input : node->inputs()) {
      if (input->constant()) inputs.push_back(*input->constant());
      if (containers.contains(input)) inputs.push_back(containers.at(input));
    }
    const auto is_visible_tensor = [&](const Value* output) {
      return output->type.holds_tensor() && aliases.may_be_returned(output);
    };
    if (inputs.size() < node->inputs().size() || !aliases.is_pure(*node) ||
        any_of(node->outputs(), is_visible_tensor)) {
      continue;
    }

    const std::optional<std::vector<Datum>> results = evaluate_node(*node, inputs);
    if (!results) continue;
    bool is_replaced = true;
    for (size_t index = 0; index < results->size(); ++index) {
      const Datum& result = (*results)[index];
      if (result.items() && Type::of(result).holds_tensor()) {
        containers.emplace(node->outputs()[index], result);
        is_replaced = false;
      } else {
        replace_by_constant(graph, node->outputs()[index], result);
        changed = true;
      }
    }
    if (is_replaced) node->erase();
  }
  return changed;
}

}  // namespace fuseline::passes
