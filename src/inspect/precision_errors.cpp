#include "inspect/precision_errors.h"

#include <fmt/core.h>

#include <cmath>
#include <span>

#include "fuseline/support/ranges.h"
#include "inspect/observe.h"

namespace fuseline {
namespace {

/// Whether `value` is a constant of two or more dimensions, or made from one alone.
bool is_weight_matrix(const Value* value) {
  const Datum* constant = value->constant();
  if (constant) return constant->is<Tensor>() && constant->as<Tensor>().sizes().size() >= 2;
  const std::vector<Value*>& inputs = value->node()->inputs();
  return inputs.size() == 1 && inputs[0]->constant() && is_weight_matrix(inputs[0]);
}

bool is_layer(const Node& node) {
  return node.outputs().size() == 1 && node.output()->type.is(Type::Kind::kTensor) &&
         node.inputs().size() > 1 && any_of(node.inputs(), is_weight_matrix);
}

double relative_distance(std::span<const Datum> actual, std::span<const Datum> exact) {
  double distance = 0;
  double length = 0;
  for (size_t index = 0; index < std::min(actual.size(), exact.size()); ++index) {
    if (!exact[index].is<Tensor>() || !is_floating(exact[index].as<Tensor>().dtype())) continue;
    const std::vector<Scalar> got = actual[index].as<Tensor>().values();
    const std::vector<Scalar> wanted = exact[index].as<Tensor>().values();
    // A size that depends on the data may have changed.
    if (got.size() != wanted.size()) return INFINITY;
    for (size_t element = 0; element < got.size(); ++element) {
      if (!std::isfinite(wanted[element].real())) continue;
      distance += std::pow(got[element].real() - wanted[element].real(), 2);
      length += std::pow(wanted[element].real(), 2);
    }
  }
  return distance == 0 ? 0 : std::sqrt(distance / length);
}

}  // namespace

PrecisionErrors::PrecisionErrors(const Program& program, const std::vector<Datum>& arguments) {
  Graph graph = program.source();
  for (const Node* node : graph.nodes()) {
    if (!is_layer(*node)) continue;
    layers.push_back({SourceOperator::of(*node)});
    graph.add_output(node->output());
  }

  const auto results_at = [&](Precision precision) {
    Options options = program.options();
    options.precision = precision;
    options.shares_state = false;
    const Program probe(graph, options);
    return observe([&](const std::vector<Datum>& copies) { return probe(copies); }, arguments)
        .results;
  };
  const std::vector<Datum> narrow = results_at(program.options().precision);
  const std::vector<Datum> full = results_at(Precision::kFull);

  const auto own = [&](const std::vector<Datum>& all) {
    return std::span(all).first(all.size() - layers.size());
  };
  error = relative_distance(own(narrow), own(full));
  for (size_t index = 0; index < layers.size(); ++index) {
    layers[index].error =
        relative_distance(std::span(narrow).subspan(own(narrow).size() + index, 1),
                          std::span(full).subspan(own(full).size() + index, 1));
  }
}

std::string PrecisionErrors::str() const {
  std::string text = "error against full precision, after each layer:\n";
  for (const auto& [source, after] : layers)
    text += fmt::format("  {:.4f}  {}  {}\n", after, source.kind, source.location());
  return text + fmt::format("error of the results: {:.4f}\n", error);
}

}  // namespace fuseline
