// A profile runs the plan's own kernels through a second entry point, which reads the clock after
// each. So the entry point of ordinary calls has no trace of it.

#include <chrono>
#include <cstring>
#include <set>

#include "executor/executable.h"
#include "fuseline/support/ranges.h"
#include "support/interrupt.h"

namespace fuseline {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kFewestCalls = 3;
constexpr size_t kMostCalls = 10'000;

/// A step within a loop gets the sum of its iterations.
struct TimedContext : runtime::Context {
  float* seconds = nullptr;
  int64_t* runs = nullptr;
  Clock::time_point mark = Clock::now();
};

void mark_time(runtime::Context* context, int32_t step) {
  auto& timed = *static_cast<TimedContext*>(context);
  const Clock::time_point before = std::exchange(timed.mark, Clock::now());
  timed.seconds[step] += std::chrono::duration<float>(timed.mark - before).count();
  ++timed.runs[step];
}

/// The inputs and constants that a graph of primitives writes.
std::set<const Value*> written_memory(const Graph& primitives) {
  const std::string write = Primitive{Primitive::Kind::kWrite}.node_kind();
  std::set<const Value*> written;
  for (const Node* node : primitives.body().all_nodes()) {
    if (node->kind != write) continue;
    const Value* target = node->inputs()[0];
    written.insert(target->node()->kind == kView ? target->node()->inputs()[0] : target);
  }
  return written;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto starts_within = [](const Tensor& inner, const Tensor& outer) {
    return reinterpret_cast<uintptr_t>(inner.address()) -
               reinterpret_cast<uintptr_t>(outer.address()) <
           static_cast<uintptr_t>(outer.span() * size_of(outer.dtype()));
  };
  return starts_within(a, b) || starts_within(b, a);
}

/// Stands in for memory that a call writes.
class Copies {
 public:
  void* of(const Tensor& original) {
    return pairs_.emplace_back(original, original.clone()).second.data();
  }

  /// Every call starts from the same contents; a position that counts calls would soon be invalid.
  void restore() const {
    for (const auto& [original, copy] : pairs_)
      std::memcpy(copy.data(), original.data(), copy.span() * size_of(copy.dtype()));
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

double median(std::vector<float>& samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

}  // namespace

Profile Executable::profile(Binding binding, const std::vector<Datum>& arguments,
                            double seconds) const {
  if (regions_) return regions_->profile(arguments, seconds);
  const codegen::Machine& machine = program_.backend.machine;
  const backend::Plan& plan = plan_;
  const Graph& primitives = lowering_.decomposer.primitives;
  // The work of a kernel whose sizes depend on the data is not known here.
  const auto evaluate = [&](const IntExpr& size) {
    return depends_on_run(size) ? 0 : signature().evaluate(size, binding);
  };

  int64_t seed = 0;
  if (lowering_.decomposer.needs_seed()) binding.arguments.push_back(&seed);
  const auto outputs = mapped(outputs_, [&](const Output& output) {
    std::shared_ptr<void> block = allocate_elements(output.dtype, evaluate(output.room));
    binding.arguments.push_back(block.get());
    return block;
  });
  const std::shared_ptr<void> arena = allocate_elements(DType::kUInt8, arena_bytes(binding));
  const std::shared_ptr<void> scratch = allocate_elements(DType::kUInt8, plan.scratch_bytes);

  Copies copies;
  const std::set<const Value*> written = written_memory(primitives);
  for (size_t index = 0; index < primitives.inputs().size(); ++index) {
    const Value& input = *primitives.inputs()[index];
    if (!written.contains(&input) || binding.arguments[index] == &seed) continue;
    const Layout layout = layout_of(input);
    binding.arguments[index] =
        copies.of({dtype_of(input), mapped(layout.sizes, evaluate),
                   mapped(layout.strides, evaluate), binding.arguments[index]});
  }
  const std::vector<void*> constants = mapped(plan.constants, [&](const Tensor& constant) {
    const bool is_state = any_of(written, [&](const Value* value) {
      return value->constant() && overlap(value->constant()->as<Tensor>(), constant);
    });
    return is_state ? copies.of(constant) : constant.data();
  });

  const codegen::LoadedCode timed(*code_, plan, signature().symbols(), machine, mark_time);
  std::vector<float> times(plan.steps.size());
  std::vector<int64_t> runs(plan.steps.size());
  const auto call = [&] {
    copies.restore();
    seed = 0;
    std::ranges::fill(times, 0);
    std::ranges::fill(runs, 0);
    TimedContext context{{.arena = arena.get(),
                          .scratch = scratch.get(),
                          .scratch_bytes = plan.scratch_bytes,
                          .constants = constants.data(),
                          .threads = program_.threads,
                          .is_interrupted = interrupt_check},
                         times.data(),
                         runs.data()};
    const int32_t status = runtime::call(timed.entry(), &context, binding.arguments.data(),
                                         binding.sizes.data(), true);
    if (status != 0) report_failure(status, context);
  };

  call();  // It meets cold caches and fresh pages.
  std::vector<std::vector<float>> samples(plan.steps.size());
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  for (size_t calls = 0; calls < kFewestCalls || (calls < kMostCalls && Clock::now() < end);
       ++calls) {
    call();
    for (size_t step = 0; step < samples.size(); ++step) samples[step].push_back(times[step]);
  }

  Profile profile{.graph = std::make_shared<Graph>(graph().clone())};
  const std::vector<Node*> nodes = graph().body().all_nodes();
  const auto source_of = [&](int place) { return SourceOperator::of(*nodes.at(place), place); };
  for (size_t step = 0; step < samples.size(); ++step) {
    if (runs[step] == 0) continue;
    const backend::Work& work = plan.steps[step].work;
    profile.kernels.push_back({work.schedule, mapped(work.nodes, source_of), median(samples[step]),
                               evaluate(work.operations) * runs[step],
                               evaluate(work.total_bytes()) * runs[step]});
  }
  return profile;
}

}  // namespace fuseline
