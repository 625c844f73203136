#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/executor/precision.h"
#include "fuseline/executor/profile.h"
#include "fuseline/ir/graph.h"

namespace fuseline {

namespace backend {
class WeightStore;
}

/// Runs the operators that Fuseline lacks. It may be called from several threads at once.
class Fallback {
 public:
  virtual ~Fallback() = default;

  /// Is shown each such node that specialisation leaves, before it runs. It may throw, to refuse
  /// it.
  virtual void expect(const Node& node) = 0;

  /// A value for each output. A tensor that lies in an argument must have that one's owner.
  virtual std::vector<Datum> run(const Node& node, const std::vector<Datum>& arguments) = 0;
};

struct Options {
  /// The most threads that a call uses. By default, the processors that the process may use.
  std::optional<int> threads;

  /// Writes go to the graph's own constants, so that several programs can keep one state.
  bool shares_state = false;

  /// Forbids the rewrites that change rounding: folding a norm into weights, and Winograd's method.
  bool exact = false;

  /// Without one, a graph that needs an operator that Fuseline lacks is refused.
  std::shared_ptr<Fallback> fallback;

  /// Anything but the default trades accuracy for speed.
  Precision precision = Precision::kFull;

  /// The modules, with all within them, that `precision` leaves alone. A name such as
  /// `encoder.layer.0` may have the wildcards of a shell.
  std::vector<std::string> keep_float32;

  /// The programs of one model's recordings share their packed weights through this. It is not part
  /// of the public interface; without it, a program has a store of its own.
  std::shared_ptr<backend::WeightStore> weights;
};

struct Stats {
  int64_t kernels = 0;      ///< Launched by the last call.
  int64_t arena_bytes = 0;  ///< The memory for the intermediate results of the last call.
  int64_t compilations = 0;
  double compile_seconds = 0;
  int64_t weight_bytes = 0;  ///< Of the constants that the last call's kernels take, as packed.
};

/// Is told of each tensor among the arguments that a call is about to write or reshape, with
/// the sizes and strides that it should have afterwards. It may throw, to prevent the call.
using ChangeListener = std::function<void(const Tensor& argument, const Tensor& now)>;

/// A graph that compiles itself for each new signature that it is called with. Sizes and ints
/// that have varied stay dynamic in later plans. It may be called from several threads at once.
class Program {
 public:
  /// Takes a copy of `graph`, which shares its weights. Throws `Unsupported` if it cannot compile.
  explicit Program(const Graph& graph, const Options& options = {});
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  /// Returns the graph's outputs. Those that view an argument share its memory and its owner.
  std::vector<Datum> operator()(const std::vector<Datum>& arguments,
                                const ChangeListener& listener = {}) const;

  /// Compiles for `arguments` if need be, without running.
  void prepare(const std::vector<Datum>& arguments) const;

  /// Makes the call only if there is a plan for `arguments` as they are, and no variable.
  std::optional<std::vector<Datum>> call_if_prepared(const std::vector<Datum>& arguments,
                                                     const ChangeListener& listener = {}) const;

  /// Whether results depend on the storage offsets and sizes in the arguments' `provenance`.
  bool observes_storage() const;

  /// The optimised graph of the last call; before any, the graph as given.
  Graph graph() const;

  /// The graph as given, with the program's present state.
  Graph source() const;

  const Options& options() const;
  Stats stats() const;

  /// Times each kernel of this call, for about `seconds` in all. The arguments, the program's state
  /// and the sequence of random numbers stay as they are.
  Profile profile(const std::vector<Datum>& arguments, double seconds = kProfileSeconds) const;

  /// Runs the compiler's passes and stages for this call once more, on a copy of the graph.
  void replay_passes(const std::vector<Datum>& arguments, const passes::Watcher& watcher) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A program that is already compiled for `example_inputs`.
Program compile(const Graph& graph, const std::vector<Datum>& example_inputs,
                const Options& options = {});

}  // namespace fuseline
