#include <filesystem>

#include "cli/commands.h"
#include "fuseline/inspect/report.h"
#include "support/files.h"

namespace fuseline::cli {

int explain(const ExplainRequest& request) {
  require_no_input_at(request.output, request);
  const Model model = load_mapped(request);
  const Graph& graph = model.graph;
  const Program program(graph, request.options);
  const std::string page =
      fuseline::explain(program, gather_arguments(model, request),
                        std::filesystem::path(request.file).filename(), request.seconds);
  PendingFile(request.output, {page}).commit();
  return 0;
}

}  // namespace fuseline::cli
