#include <algorithm>
#include <chrono>

#include "cli/commands.h"

namespace fuseline::cli {

std::string compilation_text(const Stats& stats) {
  return fmt::format("compiled in {}: {} kernel{}, {} bytes of arena, {} bytes of weights",
                     duration_text(stats.compile_seconds), stats.kernels,
                     stats.kernels == 1 ? "" : "s", stats.arena_bytes, stats.weight_bytes);
}

int bench(const BenchRequest& request) {
  const Model model = load_mapped(request);
  const Graph& graph = model.graph;
  const Program program(graph, request.options);
  const std::vector<Datum> arguments = gather_arguments(model, request);
  // First, since calls may write to their arguments.
  const Profile profile = request.profile ? program.profile(arguments, request.seconds) : Profile();
  program(arguments);
  fmt::print("{}\n", compilation_text(program.stats()));

  constexpr size_t kFewestCalls = 5;
  constexpr size_t kMostCalls = 10'000'000;
  std::vector<double> times;
  for (double total = 0;
       (total < request.seconds || times.size() < kFewestCalls) && times.size() < kMostCalls;) {
    const auto start = std::chrono::steady_clock::now();
    program(arguments);
    total += times.emplace_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  fmt::print("{} per call (median of {}; fastest {}, 90th percentile {})\n",
             duration_text(times[times.size() / 2]), times.size(), duration_text(times.front()),
             duration_text(times[times.size() * 9 / 10]));
  if (request.profile) fmt::print("\n{}", profile.str());
  return 0;
}

}  // namespace fuseline::cli
