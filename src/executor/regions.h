#pragma once

// What cannot be one plan is split: at an operator whose sizes depend on the data, at one that runs
// elsewhere, at a container that must exist, and at a branch or a loop whose types differ between
// its paths. The tensor work between becomes regions. Each is a function of its own, and so is
// specialised for the values that reach it. `regions.cpp` splits, and `run_regions.cpp` runs.

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "executor/context.h"

namespace fuseline {

class Function;

class Regions {
 public:
  /// `graph` must outlive it. `obstacle` is the node of its body that kept it from being a plan.
  Regions(const Graph& graph, const Node* obstacle, ProgramContext& program, Splitting splitting);
  ~Regions();

  std::vector<Datum> run(const std::vector<Datum>& arguments, CallContext& context) const;

  /// The kernels of each region that the call reaches, once. It writes only to copies.
  Profile profile(const std::vector<Datum>& arguments, double seconds) const;

  /// Adds the figures of the plan that each region used last.
  void add_stats(Stats& stats) const;

 private:
  class Call;

  /// A run of nodes that is compiled as a function, with its values in the graph around it.
  struct Region {
    std::unique_ptr<Function> function;
    std::vector<const Value*> inputs;
    std::vector<const Value*> outputs;
  };

  struct Step {
    enum class Kind : uint8_t {
      kRegion,    ///< The step's only region runs.
      kHost,      ///< `node` runs in the interpreter.
      kOperator,  ///< `node` runs as a region for each size that it reads, and one for its result.
      kForeign,   ///< `node` runs in the fallback.
      kBlocks,    ///< `node` is a branch or a loop.
    };

    Kind kind;
    const Node* node = nullptr;
    std::vector<std::vector<Step>> blocks;
    std::vector<const Value*> spent;  ///< The values that no later step needs.

    /// For `kOperator`, a region for each number of sizes that have been read so far. Each is made
    /// when it is first needed.
    mutable std::vector<std::shared_ptr<const Region>> regions;
  };

  std::vector<Step> split(const Block& block);
  Step step_for(const Node& node);
  bool must_stand_alone(const Node& node);
  bool touches_shared_container(const Node& node);
  Region outline(const std::vector<const Node*>& nodes, std::optional<int> answers,
                 Splitting splitting) const;
  std::shared_ptr<const Region> region_with_answers(const Step& step, size_t answers) const;

  const Graph& graph_;
  const Node* obstacle_;
  ProgramContext& program_;
  Splitting splitting_;

  /// Whether the graph compares tensors by identity. Then no branch or loop is compiled, since its
  /// results would be copies.
  bool compares_tensors_;

  /// For each `Value::id()`, whether the tensor's elements may be written.
  std::vector<bool> is_written_;

  /// For each `Value::id()`, whether it is a container that may be written.
  std::vector<bool> is_shared_;

  std::vector<Tensor> constants_;
  std::vector<Step> steps_;

  /// It guards `Step::regions` and `regions_`, and is taken under a `ForkGuard`.
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Region>> regions_;
};

}  // namespace fuseline
