#include "minify/case_files.h"

#include <filesystem>
#include <set>

#include "formats/argument_file.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ir/scanner.h"

namespace fuseline::minify {
namespace {

namespace fs = std::filesystem;

/// The file of arguments knows inputs by the names in the text, and reads them by their types.
void prepare_inputs(const Case& example) {
  std::set<std::string> taken;
  for (size_t index = 0; index < example.inputs.size(); ++index) {
    Value& input = *example.graph.inputs()[index];
    const Datum& argument = example.inputs[index];
    const std::string stem = input.name.empty() ? "input" : as_name(input.name);
    const auto is_free = [&](const std::string& name) {
      const auto is_item = [](const auto& a, const auto& b) { return a.starts_with(b + "."); };
      return !any_of(taken, [&](const std::string& other) {
        return name == other || is_item(name, other) || is_item(other, name);
      });
    };
    input.name = stem;
    for (int number = 1; !is_free(input.name); ++number) {
      input.name = fmt::format("{}_{}", stem, number);
      std::ranges::replace(input.name, '.', '_');
    }
    taken.insert(input.name);

    const bool is_vague = input.type.is(Type::Kind::kUntyped) || input.type.is(Type::Kind::kOther);
    if (is_vague && !argument.is<Tensor>()) input.type = Type::of(argument).erased();
  }
}

}  // namespace

CaseFiles::CaseFiles(const std::string& folder)
    : folder(folder),
      graph(fs::path(folder) / "minified.ir"),
      inputs(fs::path(folder) / "minified.inputs.safetensors"),
      script(fs::path(folder) / "repro.py") {}

void CaseFiles::save(const Case& example) const {
  std::error_code error;
  fs::create_directories(folder, error);
  require<ExecutionError>(!error, "cannot make the folder {}: {}", folder, error.message());

  const Case copy = example.clone();
  prepare_inputs(copy);
  PendingFile arguments = write_arguments(inputs, copy.graph, copy.inputs);
  fuseline::save(copy.graph, graph);
  arguments.commit();
}

std::vector<Datum> load_inputs(const std::string& path, const Graph& graph) {
  StoredArguments stored = read_arguments(path, graph);
  require(stored.unknown.empty(), "{} holds tensors that are no inputs of the graph: {}", path,
          join(stored.unknown, std::identity()));
  return conform_arguments(
      graph, mapped(graph.inputs(), [&](const Value* input) { return stored.given[input]; }));
}

}  // namespace fuseline::minify
