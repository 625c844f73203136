#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace fuseline {

class Graph;
class Node;

namespace passes {
struct Stage;
using Watcher = std::function<void(const Stage&)>;
}  // namespace passes

/// How long a profile measures by default.
inline constexpr double kProfileSeconds = 0.5;

/// A node of the optimised graph, and where it came from.
struct SourceOperator {
  std::string kind;    ///< As in `aten::linear`.
  std::string result;  ///< The name of its first output.
  std::string scope;   ///< The module that called it, as in `layer1.0.conv1`.
  std::string source;  ///< As in `model.py:12`, or `line 3` of a graph's text.
  int place = -1;      ///< Among the nodes of the optimised graph.

  static SourceOperator of(const Node& node, int place = -1);

  /// Its scope, or else its source without the folders.
  std::string location() const;
};

/// One launch of a kernel.
struct KernelProfile {
  std::string schedule;                   ///< As in `matmul`, or `kForeignSchedule`.
  std::vector<SourceOperator> operators;  ///< Those that it computes some of, in the graph's order.
  double seconds = 0;                     ///< The median over many calls.
  int64_t operations = 0;  ///< Its arithmetic, in which a multiply-add counts as two.
  int64_t bytes = 0;       ///< Of all that it reads and writes, each counted once.

  double gflops() const;
  double gigabytes_per_second() const;

  /// The kinds of its operators, as in `linear, gelu`.
  std::string operators_text() const;

  /// The first module or source line that is known of its operators.
  std::string location() const;
};

/// Stands in a profile for an operator that runs in PyTorch, whose work is not counted.
inline constexpr char kForeignSchedule[] = "pytorch";

/// Runs the compiler's passes and stages once more, on a copy of a graph.
using PassReplay = std::function<void(const passes::Watcher&)>;

struct Profile {
  std::vector<KernelProfile> kernels;  ///< In the order that they run.
  std::shared_ptr<const Graph> graph;  ///< A copy of the optimised graph that they are made from.

  /// If the program is split, what shows the passes on each region that the call has reached.
  std::vector<PassReplay> regions;

  double seconds() const;

  /// The sums over the kernels of each schedule, slowest first, without operators.
  std::vector<KernelProfile> by_schedule() const;

  /// A table with a line for each kernel, and then one for each schedule.
  std::string str() const;
};

}  // namespace fuseline
