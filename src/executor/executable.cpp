#include "executor/executable.h"

#include "ops/seed.h"
#include "passes/origin.h"
#include "support/interrupt.h"
#include "support/ranges.h"

namespace fuseline {

Executable::Executable(const Graph& source, const std::vector<Datum>& arguments, Compiler& compiler,
                       const Variation& variation, Splitting splitting)
    : compiler_(compiler),
      lowering_(source, arguments, compiler.machine.target, variation, {},
                [&](Lowering& lowering) {
                  lowering.may_split = splitting != Splitting::kNever;
                  lowering.has_fallback = lowering.may_split && compiler.fallback;
                }),
      constants_(
          mapped(lowering_.plan.constants, [](const Tensor& tensor) { return tensor.data(); })) {
  if (lowering_.obstacle) {
    regions_ = std::make_unique<Regions>(graph(), lowering_.obstacle, compiler, splitting);
    return;
  }
  code_ = std::make_unique<codegen::LoadedCode>(lowering_.plan, signature().symbols(),
                                                compiler.machine);
  const Graph& primitives = lowering_.decomposer.primitives;
  for (const Value* output : primitives.outputs())
    outputs_.push_back({dtype_of(*output), layout_of(*output).numel()});
  int place = 0;
  for (size_t index = 0; index < arguments.size(); ++index)
    find_changes(signature().patterns()[index], lowering_.inputs[index], place);
  for (loops::Kernel& kernel : lowering_.plan.kernels) kernel.body = decltype(kernel.body)();
}

void Executable::add_stats(Stats& stats) const {
  if (regions_) regions_->add_stats(stats);
  stats.kernels += std::ssize(lowering_.plan.steps);
  std::map<const void*, int64_t> distinct;
  for (const Tensor& constant : lowering_.plan.constants)
    distinct[constant.data()] = constant.span() * size_of(constant.dtype());
  for (const auto& [data, bytes] : distinct) stats.weight_bytes += bytes;
}

void Executable::find_changes(const Arg& before, const Arg& after, int& place) {
  if (before.is_sequence()) {
    for (size_t index = 0; index < before.items().size(); ++index)
      find_changes(before.items()[index], after.items()[index], place);
  }
  if (before.is<Sym>() && (lowering_.decomposer.is_written(before.tensor()) ||
                           before.tensor().layout() != after.tensor().layout())) {
    changes_.emplace_back(place, after.tensor());
  }
  place += before.is<Sym>() || before.is<Real>();
}

void Executable::report_failure(int status, const runtime::Context& context) const {
  if (status == kFuselineInterrupted) throw Interrupted();
  const int step = status - 1;
  if (const ptrdiff_t raise = step - std::ssize(lowering_.plan.steps); raise >= 0)
    throw ExecutionError(lowering_.plan.raises[raise]);
  const loops::Check& check = lowering_.plan.steps[step].checks[context.failed_check];
  fail<ExecutionError>("{}: {}{}", Origin::parse(check.operation).operation,
                       check.complaint.empty()
                           ? index_error(context.failed_value, context.failed_bound)
                           : check.complaint,
                       check.whereabouts);
}

std::vector<Datum> Executable::run(Binding& binding, const std::vector<Datum>& arguments,
                                   const ChangeListener& listener) const {
  if (regions_) return regions_->run(arguments, listener);
  BufferPool& arenas = compiler_.arenas;
  int64_t seed = 0;
  if (lowering_.decomposer.needs_seed()) {
    seed = next_seed();
    binding.arguments.push_back(&seed);
    binding.tensors.push_back(nullptr);
  }

  const auto evaluate = [&](const IntExpr& size) { return signature().evaluate(size, binding); };
  auto blocks = mapped(outputs_, [&](const Output& output) {
    std::shared_ptr<void> block = allocate_elements(output.dtype, evaluate(output.elements));
    binding.arguments.push_back(block.get());
    return block;
  });

  const auto view = [&](const Sym& result) {
    const int place = lowering_.decomposer.place_of(result);
    const auto inputs = std::ssize(binding.tensors);
    const Layout& layout = result.layout();
    void* data = static_cast<char*>(binding.arguments[place]) +
                 evaluate(layout.offset) * size_of(result.dtype());
    return Tensor(result.dtype(), mapped(layout.sizes, evaluate), mapped(layout.strides, evaluate),
                  data, place < inputs ? binding.tensors[place]->owner() : blocks[place - inputs]);
  };
  for (const auto& [place, now] : changes_) {
    if (listener) listener(*binding.tensors[place], view(now));
  }

  const int64_t bytes = arena_bytes(binding);
  runtime::Context context{.arena = bytes > 0 ? arenas.take(bytes) : nullptr,
                           .constants = constants_.data(),
                           .threads = compiler_.machine.target.threads,
                           .is_interrupted = interrupt_check.load(std::memory_order_relaxed)};
  const int32_t status = code_->entry()(&context, binding.arguments.data(), binding.sizes.data());
  if (context.arena) arenas.give_back(context.arena);
  if (status != 0) report_failure(status, context);
  if (lowering_.decomposer.needs_seed()) continue_seeds(seed, lowering_.decomposer.draws);

  // An output that is only a copy of an input gives way to that.
  for (const auto [place, tag_place] : lowering_.decomposer.tagged_outputs) {
    const int64_t tag = *static_cast<int64_t*>(binding.arguments[tag_place]);
    if (tag < 0) continue;
    const int64_t input = tag % Decomposer::kTagBase;
    const Tensor& original = *binding.tensors[input];
    binding.arguments[place] = static_cast<char*>(binding.arguments[input]) +
                               tag / Decomposer::kTagBase * size_of(original.dtype());
    blocks[place - binding.tensors.size()] = original.owner();
  }

  return mapped(lowering_.results, [&](const Arg& result) {
    return result.to_datum(std::cref(view), std::cref(evaluate));
  });
}

}  // namespace fuseline
