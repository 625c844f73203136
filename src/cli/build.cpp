#include <charconv>

#include "cli/commands.h"
#include "formats/result_names.h"
#include "fuseline/aot/build.h"

namespace fuseline::cli {
namespace {

void read_bounds(const std::vector<std::string>& assignments, std::string_view flag,
                 std::map<std::string, int64_t>& bounds) {
  for (const std::string& assignment : assignments) {
    const auto [name, text] = split_assignment(assignment);
    const char* end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data(), end, bounds[name]);
    require<UsageError>(error == std::errc() && rest == end, "{} needs NAME=N or N, not '{}'", flag,
                        assignment);
  }
}

}  // namespace

int build(const BuildRequest& request) {
  BuildOptions options{.name = request.name,
                       .target = request.target,
                       .cpu = request.cpu,
                       .threads = request.options.threads,
                       .exact = request.options.exact,
                       .precision = request.options.precision,
                       .keep_float32 = request.options.keep_float32};
  read_bounds(request.min, "--min", options.min);
  read_bounds(request.max, "--max", options.max);
  read_bounds(request.sizes, "--size", options.min);
  read_bounds(request.sizes, "--size", options.max);
  try {
    options.check();
  } catch (const InvalidProgram& error) {
    throw UsageError(error.what());
  }

  const Model model = load_mapped(request);
  const Graph& graph = model.graph;
  for (const auto& [input, value] : given_arguments(model, request))
    options.examples[input->name] = value;
  options.output_names = result_names(model.calling);
  const BuildReport report = fuseline::build(graph, request.output, options);
  for (const std::string& file : report.files) fmt::print("wrote {}\n", file);
  fmt::print("{} plan{}, {} bytes of weights, {} bytes for a context, {} bytes of stack\n",
             report.plans, report.plans == 1 ? "" : "s", report.weight_bytes, report.context_bytes,
             report.stack_bytes);
  for (const std::string& note : report.notes) fmt::print("note: {}\n", note);
  return 0;
}

}  // namespace fuseline::cli
