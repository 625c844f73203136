// A model of how a plan would run on more cores than there are. `scaling.py` drives it.
//
// usage: scaling GRAPH INPUT.npy... THREADS...
//
// A plan is cut for each number of threads. One core then runs each thread's share of each step in
// turn, and times it. A step counts as long as its slowest share. A line of the output has the
// plan's threads, and a step's schedule, its threads, its microseconds, and the bytes that its
// first thread reads.

#include <fmt/core.h>

#include <chrono>
#include <deque>
#include <map>
#include <set>
#include <span>

#include "codegen/loaded_code.h"
#include "executor/lowering.h"
#include "formats/input_file.h"
#include "formats/npy.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using backend::Instruction;
using Clock = std::chrono::steady_clock;

constexpr int kLeastCalls = 11;
constexpr std::chrono::seconds kLeastTime(3);

int64_t count_shares(int64_t items, int64_t grain, int threads) {
  return std::clamp<int64_t>(items / grain, 1, threads);
}

/// The shares are those that the thread pool starts from.
int64_t share_start(int64_t items, int64_t shares, int64_t share) {
  return items / shares * share + std::min(share, items % shares);
}

struct TimedContext : runtime::Context {
  /// The microseconds of each share of each step, in the order in which the steps ran.
  std::vector<std::pair<int, std::vector<double>>> steps;
  std::vector<double> shares;
  Clock::time_point mark = Clock::now();

  double lap() {
    const Clock::time_point before = std::exchange(mark, Clock::now());
    return std::chrono::duration<double, std::micro>(mark - before).count();
  }
};

void run_shares(runtime::Task task, void* const* arguments, int64_t items, int64_t grain) {
  auto& context = *static_cast<TimedContext*>(static_cast<runtime::Context*>(arguments[0]));
  const int64_t shares = count_shares(items, grain, context.threads);
  for (int64_t share = 0; share < shares; ++share) {
    task(arguments, share_start(items, shares, share), share_start(items, shares, share + 1),
         context.scratch);
    context.shares.push_back(context.lap());
  }
}

void end_step(runtime::Context* given, int32_t step) {
  auto& context = *static_cast<TimedContext*>(given);
  if (context.shares.empty()) context.shares.push_back(context.lap());
  context.steps.emplace_back(step, std::exchange(context.shares, {}));
  context.lap();
}

/// Which parts of its memories a kernel's items read. An item's coordinates are the values that
/// the kernel derives directly from its number. Two items read the same part of a memory if they
/// agree in the coordinates that its addresses depend on.
class Footprints {
 public:
  explicit Footprints(const backend::Kernel& kernel) {
    for (const Instruction& instruction : kernel.body) {
      using enum Instruction::Kind;
      if (instruction.kind == kItems) {
        ranges_.push_back({instruction.index, instruction.start.constant_term()});
      } else if (ranges_.empty()) {
        continue;
      } else if (instruction.kind == kLet) {
        sources_[instruction.index] = coordinates_in(instruction.start);
      } else if (instruction.kind == kLoad || instruction.kind == kPointer) {
        Coordinates& used = ranges_.back().by_memory[instruction.memory];
        used.merge(coordinates_in(instruction.index));
        if (!instruction.operands.empty()) used.insert(ranges_.back().item);
      }
    }
  }

  /// The number of different parts of `memory` that the first `count` items read.
  size_t count_parts(int memory, int64_t count) const {
    size_t total = 0;
    for (const auto& [item, first, by_memory] : ranges_) {
      const auto used = by_memory.find(memory);
      if (used == by_memory.end()) continue;
      std::set<Dims> parts;
      for (int64_t index = 0; index < std::min(count - first, item.extent().constant_term());
           ++index) {
        parts.insert(mapped(used->second, [&](const IntExpr& coordinate) {
          return coordinate.substitute(item, index).constant_term();
        }));
      }
      total += parts.size();
    }
    return total;
  }

 private:
  using Coordinates = std::set<IntExpr, IntExpr::Order>;

  struct ItemRange {
    IntExpr item;
    int64_t first;
    std::map<int, Coordinates> by_memory;
  };

  Coordinates coordinates_in(const IntExpr& index) {
    const IntExpr& item = ranges_.back().item;
    if (index.variables() == Shape{item}) return {index};
    Coordinates found;
    for (const IntExpr& variable : index.variables())
      found.merge(variable == item ? Coordinates{item} : Coordinates(sources_[variable]));
    return found;
  }

  std::vector<ItemRange> ranges_;
  std::map<IntExpr, Coordinates, IntExpr::Order> sources_;  ///< What each variable follows from.
};

int64_t bytes_read_by_first_thread(const backend::Step& step, const backend::Kernel& kernel,
                                   int64_t shares) {
  const Footprints footprints(kernel);
  const int64_t items = kernel.items.constant_term();
  int64_t total = 0;
  auto bytes = step.work.bytes.begin();
  for (int memory = 0; memory < std::ssize(kernel.memories); ++memory) {
    if (kernel.memories[memory].elements > 0) continue;
    const size_t own = footprints.count_parts(memory, share_start(items, shares, 1));
    const size_t all = std::max<size_t>(footprints.count_parts(memory, items), 1);
    total += static_cast<int64_t>((bytes++)->constant_term() * own / all);
  }
  return total;
}

/// The graph, compiled for a number of threads, with the memory for its calls.
class Trial {
 public:
  Trial(const Graph& graph, const std::vector<Datum>& inputs, const Backend& backend)
      : lowering_(graph, inputs, Variation::fixed()),
        compiled_(lowering_.compile(backend, codegen::Format::kObjectPerKernel)),
        plain_(compiled_.code),
        timed_(plain_, compiled_.plan, {}, backend.machine, end_step) {
    const backend::Plan& plan = compiled_.plan;
    for (const Datum& input : inputs) arguments_.push_back(input.as<Tensor>().data());
    for (const Value* output : lowering_.decomposer.primitives.outputs())
      arguments_.push_back(allocate(dtype_of(*output), layout_of(*output).numel()));
    for (const Tensor& constant : plan.constants) constants_.push_back(constant.data());
    context_ = {.arena = allocate(DType::kUInt8, plan.arena_bytes),
                .scratch = allocate(DType::kUInt8, plan.scratch_bytes),
                .constants = constants_.data(),
                .launch = run_shares,
                .threads = backend.machine.target.cores};
  }

  void call() {
    TimedContext& context = calls_.emplace_back(TimedContext{context_});
    require(timed_.entry()(&context, arguments_.data(), nullptr) == 0, "the call has failed");
  }

  void print_steps() const {
    for (size_t turn = 0; turn < calls_[0].steps.size(); ++turn) {
      const auto& [number, shares] = calls_[0].steps[turn];
      const backend::Step& step = compiled_.plan.steps[number];
      const backend::Kernel& kernel = compiled_.plan.kernels[step.kernel];
      fmt::print("{}\t{}\t{}\t{}\t{}\n", context_.threads, step.work.schedule, shares.size(),
                 slowest_share(turn), bytes_read_by_first_thread(step, kernel, std::ssize(shares)));
    }
  }

 private:
  void* allocate(DType dtype, const IntExpr& count) {
    return blocks_.emplace_back(allocate_elements(dtype, count.constant_term())).get();
  }

  /// The median time of the slowest share of the step that ran as number `turn`.
  double slowest_share(size_t turn) const {
    double slowest = 0;
    for (size_t share = 0; share < calls_[0].steps[turn].second.size(); ++share) {
      auto times =
          mapped(calls_, [&](const TimedContext& call) { return call.steps[turn].second[share]; });
      std::ranges::sort(times);
      slowest = std::max(slowest, times[times.size() / 2]);
    }
    return slowest;
  }

  Lowering lowering_;
  Compiled compiled_;
  codegen::LoadedCode plain_;
  codegen::LoadedCode timed_;
  std::vector<std::shared_ptr<void>> blocks_;
  std::vector<void*> arguments_;
  std::vector<void*> constants_;
  runtime::Context context_;
  std::vector<TimedContext> calls_;
};

}  // namespace
}  // namespace fuseline

int main(int count, char** words) {
  using namespace fuseline;
  require(count >= 3, "usage: scaling GRAPH INPUT.npy... THREADS...");
  const Graph graph = load(words[1]);
  std::vector<Datum> inputs;
  std::deque<Trial> trials;
  Backend backend;
  for (const std::string word : std::span(words + 2, count - 2)) {
    if (word.ends_with(".npy")) {
      inputs.emplace_back(read_npy(InputFile(word)));
    } else {
      backend.machine.target.cores = std::stoi(word);
      trials.emplace_back(graph, inputs, backend);
    }
  }

  // The plans take turns, so that a change in the machine's speed meets them all.
  const auto end = Clock::now() + kLeastTime;
  for (int round = 0; round < kLeastCalls || Clock::now() < end; ++round)
    std::ranges::for_each(trials, &Trial::call);
  std::ranges::for_each(trials, &Trial::print_steps);
}
