#include "cli/commands.h"
#include "formats/safetensors.h"
#include "fuseline/support/ranges.h"
#include "inspect/observe.h"
#include "inspect/precision_errors.h"
#include "interp/compare.h"
#include "ir/printer.h"
#include "ops/seed.h"

namespace fuseline::cli {
namespace {

using Leaves = std::vector<std::pair<std::string, Datum>>;

std::string summary(const Datum& value) {
  if (!value.is<Tensor>()) return literal_text(value);
  const auto& tensor = value.as<Tensor>();
  constexpr int64_t kShown = 6;
  Dims corner = tensor.sizes();
  for (int64_t& size : corner) size = std::min<int64_t>(size, &size == &corner.back() ? kShown : 1);
  const std::vector<Scalar> first = tensor.view(corner, tensor.strides()).values();
  return fmt::format("{} = [{}{}]", tensor.str(),
                     join(first,
                          [](const Scalar& item) {
                            return is_floating(item.dtype()) ? fmt::format("{:.6g}", item.real())
                                                             : item.str();
                          }),
                     std::ssize(first) < tensor.numel() ? ", ..." : "");
}

void write_outputs(const std::string& path, const Leaves& leaves) {
  NamedTensors tensors;
  for (const auto& [name, value] : leaves) {
    if (value.is<Tensor>()) tensors[name] = value.as<Tensor>();
    if (value.is<double>()) tensors[name] = Tensor::from(DType::kFloat64, {}, {value.as<double>()});
    if (value.is<int64_t>()) tensors[name] = Tensor::from(DType::kInt64, {}, {value.as<int64_t>()});
    if (value.is<bool>()) tensors[name] = Tensor::from(DType::kBool, {}, {value.as<bool>()});
  }
  write_safetensors(path, tensors).commit();
}

}  // namespace

int run(const RunRequest& request) {
  require_no_input_at(request.output, request);
  const Model model = load_mapped(request);
  const Graph& graph = model.graph;
  const Program program(graph, request.options);
  const std::vector<Datum> arguments = gather_arguments(model, request);
  // First, since the program may write to its arguments.
  const bool is_narrow = request.options.precision != Precision::kFull;
  const std::string errors =
      request.check && is_narrow ? PrecisionErrors(program, arguments).str() : "";
  const Observation expected =
      request.check && !is_narrow ? observe(graph, arguments, request.seed) : Observation();
  const FixedSeed seed(request.seed);
  const std::vector<Datum> outputs = program(arguments);
  fmt::print("{}\n", compilation_text(program.stats()));

  Leaves leaves;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const bool is_named = index < model.output_names.size();
    for_each_leaf(
        outputs[index],
        [&](const Datum& leaf, const std::string& path) { leaves.emplace_back(path, leaf); },
        is_named ? model.output_names[index] : fmt::format("output{}", index));
  }
  for (const auto& [name, value] : leaves) fmt::print("{}: {}\n", name, summary(value));
  if (!request.output.empty()) write_outputs(request.output, leaves);
  fmt::print("{}", errors);
  if (!request.check || is_narrow) return 0;

  const Comparison comparison =
      compare(Tuple{{Tuple{mapped(leaves, [](const auto& leaf) { return leaf.second; })},
                     Tuple{arguments}}},
              Tuple{{Tuple{expected.results}, Tuple{expected.arguments}}});
  require<ExecutionError>(comparison.mismatch.empty(),
                          "the check against the interpreter failed: {}", comparison.mismatch);
  fmt::print("check against the interpreter passed; largest relative difference {:.1e}\n",
             comparison.difference);
  return 0;
}

}  // namespace fuseline::cli
