// A model of how a plan would run on more cores than there are. `scaling.py` drives it.
//
// usage: scaling THREADS GRAPH INPUT.npy...
//
// The plan is cut for THREADS. One core then runs each thread's share of each step in turn, and
// times it. A step counts as long as its slowest share. For each step, this prints its schedule,
// its threads, its microseconds, and the bytes that its first thread reads.

#include <fmt/core.h>

#include <chrono>
#include <map>
#include <set>

#include "codegen/loaded_code.h"
#include "executor/lowering.h"
#include "formats/input_file.h"
#include "formats/npy.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

using backend::Instruction;
using Clock = std::chrono::steady_clock;

constexpr int kCalls = 9;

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

std::vector<TimedContext> time_calls(const Lowering& lowering, const Compiled& compiled,
                                     const Backend& backend, const std::vector<Datum>& inputs) {
  const backend::Plan& plan = compiled.plan;
  const codegen::LoadedCode plain(compiled.code);
  const codegen::LoadedCode timed(plain, plan, {}, backend.machine, end_step);

  std::vector<std::shared_ptr<void>> blocks;
  const auto allocate = [&](DType dtype, const IntExpr& count) {
    return blocks.emplace_back(allocate_elements(dtype, count.constant_term())).get();
  };
  auto arguments = mapped(inputs, [](const Datum& input) { return input.as<Tensor>().data(); });
  for (const Value* output : lowering.decomposer.primitives.outputs())
    arguments.push_back(allocate(dtype_of(*output), layout_of(*output).numel()));
  const auto constants = mapped(plan.constants, [](const Tensor& tensor) { return tensor.data(); });
  const runtime::Context fresh{.arena = allocate(DType::kUInt8, plan.arena_bytes),
                               .scratch = allocate(DType::kUInt8, plan.scratch_bytes),
                               .constants = constants.data(),
                               .launch = run_shares,
                               .threads = backend.machine.target.cores};

  std::vector<TimedContext> calls;
  for (int call = 0; call < kCalls; ++call) {
    TimedContext& context = calls.emplace_back(TimedContext{fresh});
    require(timed.entry()(&context, arguments.data(), nullptr) == 0, "the call has failed");
  }
  return calls;
}

/// The median time of the slowest share of the step that ran as number `turn`.
double slowest_share(const std::vector<TimedContext>& calls, size_t turn) {
  double slowest = 0;
  for (size_t share = 0; share < calls[0].steps[turn].second.size(); ++share) {
    auto times =
        mapped(calls, [&](const TimedContext& call) { return call.steps[turn].second[share]; });
    std::ranges::sort(times);
    slowest = std::max(slowest, times[times.size() / 2]);
  }
  return slowest;
}

void print_steps(int threads, const Graph& graph, const std::vector<Datum>& inputs) {
  const Backend backend({.threads = threads});
  Lowering lowering(graph, inputs, Variation::fixed());
  const Compiled compiled = lowering.compile(backend, codegen::Format::kObjectPerKernel);
  const std::vector<TimedContext> calls = time_calls(lowering, compiled, backend, inputs);
  for (size_t turn = 0; turn < calls[0].steps.size(); ++turn) {
    const auto& [number, shares] = calls[0].steps[turn];
    const backend::Step& step = compiled.plan.steps[number];
    fmt::print(
        "{}\t{}\t{}\t{}\n", step.work.schedule, shares.size(), slowest_share(calls, turn),
        bytes_read_by_first_thread(step, compiled.plan.kernels[step.kernel], std::ssize(shares)));
  }
}

}  // namespace
}  // namespace fuseline

int main(int count, char** words) {
  using namespace fuseline;
  require(count >= 3, "usage: scaling THREADS GRAPH INPUT.npy...");
  std::vector<Datum> inputs;
  for (int index = 3; index < count; ++index)
    inputs.emplace_back(read_npy(InputFile(words[index])));
  print_steps(std::stoi(words[1]), load(words[2]), inputs);
}
