#include "executor/executable.h"

#include "ops/seed.h"
#include "passes/origin.h"
#include "support/ranges.h"

namespace fuseline {

Executable::Executable(const Graph& source, const std::vector<Datum>& arguments,
                       const codegen::Machine& machine, const Variation& variation)
    : lowering_(source, arguments, machine.target, variation),
      code_(lowering_.plan, signature().symbols(), machine),
      constants_(
          mapped(lowering_.plan.constants, [](const Tensor& tensor) { return tensor.data(); })) {
  const Graph& primitives = lowering_.decomposer.primitives;
  for (const Value* output : primitives.outputs())
    outputs_.push_back({dtype_of(*output), layout_of(*output).numel()});
  int place = 0;
  for (size_t index = 0; index < arguments.size(); ++index)
    find_changes(signature().patterns()[index], lowering_.inputs[index], place);
  for (loops::Kernel& kernel : lowering_.plan.kernels) kernel.body = decltype(kernel.body)();
}

int64_t Executable::weight_bytes() const {
  std::map<const void*, int64_t> distinct;
  for (const Tensor& constant : lowering_.plan.constants)
    distinct[constant.data()] = constant.span() * size_of(constant.dtype());
  int64_t total = 0;
  for (const auto& [data, bytes] : distinct) total += bytes;
  return total;
}

void Executable::find_changes(const Arg& before, const Arg& after, int& place) {
  if (before.is_sequence()) {
    require<Unsupported>(before.items().size() == after.items().size(),
                         "a list that is an argument cannot be changed");
    for (size_t index = 0; index < before.items().size(); ++index)
      find_changes(before.items()[index], after.items()[index], place);
  }
  if (before.is<Sym>() && (lowering_.decomposer.is_written(before.tensor()) ||
                           before.tensor().layout() != after.tensor().layout())) {
    changes_.emplace_back(place, after.tensor());
  }
  place += before.is<Sym>() || before.is<Real>();
}

void Executable::report_failure(int step, const runtime::Context& context) const {
  const loops::Check& check = lowering_.plan.steps[step].checks[context.failed_check];
  fail<ExecutionError>("{}: {}{}", Origin::parse(check.operation).operation,
                       check.complaint.empty()
                           ? index_error(context.failed_value, context.failed_bound)
                           : check.complaint,
                       check.whereabouts);
}

std::vector<Datum> Executable::run(Binding& binding, int threads, BufferPool& arenas,
                                   const ChangeListener& listener) const {
  int64_t seed = 0;
  if (lowering_.decomposer.needs_seed()) {
    seed = next_seed();
    binding.arguments.push_back(&seed);
    binding.tensors.push_back(nullptr);
  }

  const auto evaluate = [&](const IntExpr& size) { return signature().evaluate(size, binding); };
  const auto blocks = mapped(outputs_, [&](const Output& output) {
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
                           .threads = threads};
  const int32_t status = code_.entry()(&context, binding.arguments.data(), binding.sizes.data());
  if (context.arena) arenas.give_back(context.arena);
  if (status != 0) report_failure(status - 1, context);

  return mapped(lowering_.results, [&](const Arg& result) {
    return result.to_datum(std::cref(view), std::cref(evaluate));
  });
}

}  // namespace fuseline
