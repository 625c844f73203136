#include "formats/onnx/translations.h"

#include <sstream>

namespace fuseline::onnx {

void Translations::add(std::string_view names, const Body& body, int traits) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) entries_[name] = {body, traits};
}

const Translations& Translations::all() {
  static const Translations table = [] {
    Translations filled;
    for (const auto add_family :
         {add_activations, add_arithmetic, add_attention, add_constants, add_control_flow,
          add_convolutions, add_indexing, add_layers, add_vector_norms, add_pools, add_quantization,
          add_recurrent, add_reductions, add_resize, add_sequences, add_shapes, add_slices})
      add_family(filled);
    return filled;
  }();
  return table;
}

bool Translations::has(std::string_view name) { return all().entries_.contains(name); }

Terms Translations::translate(std::string_view name, Operation& operation) {
  const auto& [body, traits] = all().entries_.find(name)->second;
  const std::optional<DType> narrow = (traits & kWidens) ? operation.widen() : std::nullopt;
  const Term result = body(operation);
  operation.require_all_used();

  Terms results = result.kind == Term::Kind::kList ? result.items : Terms{result};
  if (traits & kKeepsType)
    results[0] = results[0].knowing(operation.input(0).facts.without_sizes());
  for (Term& each : results) {
    if (narrow && each.is_tensor() && each.dtype() == DType::kFloat32) each = cast(each, *narrow);
  }
  return results;
}

}  // namespace fuseline::onnx
