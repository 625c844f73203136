#include "formats/pt2/default_dtype.h"

#include <optional>

#include "fuseline/support/ranges.h"
#include "ops/operator.h"

namespace fuseline::pt2 {
namespace {

using Kind = Type::Kind;

/// Whether a value is, or lists, a tensor that is not known to hold ints or bools.
bool may_hold_floats(const Value* value) {
  if (value->node()->kind == kListConstruct)
    return any_of(value->node()->inputs(), may_hold_floats);
  if (!value->type.is(Kind::kTensor)) return false;
  const std::optional<DType> dtype = value->type.details().dtype();
  return !dtype || is_floating(*dtype);
}

/// The default dtype, if the type of this node's result shows it.
std::optional<DType> shown_by(const Node& node) {
  if (node.outputs().empty() || !node.outputs()[0]->type.is(Kind::kTensor)) return std::nullopt;
  const std::optional<DType> dtype = node.outputs()[0]->type.details().dtype();
  if (!dtype || !is_floating(*dtype) || any_of(node.inputs(), may_hold_floats)) return std::nullopt;

  // The result of `float_power` is always a double.
  const bool is_usual = node.kind.starts_with("aten::") && node.kind != "aten::float_power";
  const Operator* op = is_usual ? find_operator(node) : nullptr;
  if (!op) return std::nullopt;
  const std::vector<Parameter>& parameters = op->schema.arguments;
  for (size_t index = 0; index < std::min(parameters.size(), node.inputs().size()); ++index) {
    if (parameters[index].name == "dtype" && !node.inputs()[index]->type.is(Kind::kNone))
      return std::nullopt;
  }
  return dtype;
}

}  // namespace

void restore_default_dtype(Graph& graph) {
  const auto nodes = graph.body().all_nodes();
  const auto shown = mapped(nodes, [](const Node* node) { return shown_by(*node); });
  const auto first =
      std::ranges::find_if(shown, [](const auto& dtype) { return dtype.has_value(); });

  // The code may have changed the default on its way, so the latest that was shown holds.
  DType dtype = first == shown.end() ? DType::kFloat32 : first->value_or(DType::kFloat32);
  for (size_t index = 0; index < nodes.size(); ++index) {
    dtype = shown[index].value_or(dtype);
    if (dtype != DType::kFloat32 && nodes[index]->kind.starts_with("aten::"))
      nodes[index]->attributes.push_back({"default_dtype", Datum(int64_t{info(dtype).aten_code})});
  }
}

}  // namespace fuseline::pt2
