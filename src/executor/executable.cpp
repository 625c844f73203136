#include "executor/executable.h"

#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "ops/seed.h"
#include "passes/origin.h"
#include "support/hash.h"
#include "support/interrupt.h"
#include "support/log.h"
#include "tensor/bounded_sizes.h"

namespace fuseline {

Executable::Executable(const Graph& source, const std::vector<Datum>& arguments,
                       ProgramContext& program, const Variation& variation, Splitting splitting,
                       bool bounds_sizes)
    : program_(program), lowering_(source, arguments, variation) {
  Decomposer& decomposer = lowering_.decomposer;
  decomposer.bounds_sizes = bounds_sizes;
  try {
    compile(arguments, splitting);
    if (bounds_sizes && decomposer.has_data_sizes()) require_modest_bounds();
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    if (!bounds_sizes || !decomposer.has_data_sizes()) throw;
    log_line(
        fmt::format("a size that depends on the data cannot stay in the plan: {}", error.what()));
    throw NeedsSplit();
  }
}

void Executable::compile(const std::vector<Datum>& arguments, Splitting splitting) {
  const Node* obstacle = lower(splitting);
  lowering_.signature.pin_floats(lowering_.decomposer.pinned_floats());
  if (obstacle) {
    regions_ = std::make_unique<Regions>(graph(), obstacle, program_, splitting);
    return;
  }

  Compiled compiled =
      program_.backend.compile(lowering_.decomposer.primitives, graph(),
                               {codegen::Format::kObjectPerKernel, signature().symbols()});
  plan_ = std::move(compiled.plan);
  code_ = std::make_unique<codegen::LoadedCode>(compiled.code);
  constants_ = mapped(plan_.constants, [](const Tensor& tensor) { return tensor.data(); });

  const Graph& primitives = lowering_.decomposer.primitives;
  for (const Value* output : primitives.outputs()) {
    const IntExpr elements = layout_of(*output).numel();
    outputs_.push_back({dtype_of(*output), elements, greatest_size(elements)});
  }
  int place = 0;
  for (size_t index = 0; index < arguments.size(); ++index)
    find_changes(signature().patterns()[index], lowering_.inputs[index], place);
  for (backend::Kernel& kernel : plan_.kernels) kernel.body = decltype(kernel.body)();
}

/// Memory that is set aside and never touched costs nothing, but the system limits it.
void Executable::require_modest_bounds() const {
  constexpr int64_t kMostBytes = int64_t{2} << 30;
  IntExpr bytes = plan_.arena_bytes;
  for (const Output& output : outputs_) bytes += output.room * size_of(output.dtype);
  require<Undecided>(!decide_less(kMostBytes, bytes), "its bound takes too much memory");
}

const Node* Executable::lower(Splitting splitting) {
  const bool may_split = splitting != Splitting::kNever;
  const bool may_fall_back = may_split && program_.fallback;
  lowering_.optimize();
  if (!may_fall_back) require_known_operators(graph());
  try {
    lowering_.decompose();
    return nullptr;
  } catch (Unsupported& error) {
    const bool is_undecided = dynamic_cast<const Undecided*>(&error) != nullptr;
    const Decomposer& decomposer = lowering_.decomposer;
    if (decomposer.bounds_sizes && decomposer.has_data_sizes()) throw;
    if (!(is_undecided ? may_split : may_fall_back)) throw;
    log_line(fmt::format("the program is split into regions: {}", error.what()));
    return lowering_.decomposer.obstacle();
  }
}

void Executable::add_stats(Stats& stats) const {
  if (regions_) regions_->add_stats(stats);
  stats.kernels += std::ssize(plan_.steps);
  std::map<const void*, int64_t> distinct;
  for (const Tensor& constant : plan_.constants)
    distinct[constant.address()] = constant.span() * size_of(constant.dtype());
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
  if (before.is<Sym>()) places_.try_emplace(before.tensor().object, place);
  place += before.is<Sym>() || before.is<Real>();
}

int64_t Executable::evaluate(const IntExpr& size, const Binding& binding) const {
  for (const auto& [measured, place] : lowering_.decomposer.measured_outputs) {
    if (measured == size) return *static_cast<const int64_t*>(binding.arguments[place]);
  }
  return signature().evaluate(size, binding);
}

Provenance Executable::provenance_of(const Sym& result, const void* data, int place,
                                     const Binding& binding, uint64_t& call) const {
  const auto distance_from = [&](const void* start) {
    return (static_cast<const char*>(data) - static_cast<const char*>(start)) /
           size_of(result.dtype());
  };
  const auto in_elements = [&](int64_t count, DType dtype) {
    return count * size_of(dtype) / size_of(result.dtype());
  };
  if (place >= std::ssize(binding.tensors)) {
    const auto& [dtype, elements, room] = outputs_[place - binding.tensors.size()];
    return {.storage_offset = distance_from(binding.arguments[place]),
            .storage_size = in_elements(evaluate(elements, binding), dtype),
            .is_conjugate = result.is_conjugate(),
            .object = result.object};
  }
  const Tensor& input = *binding.tensors[place];
  Provenance provenance = input.provenance;
  provenance.storage_offset =
      in_elements(provenance.storage_offset, input.dtype()) + distance_from(input.address());
  provenance.storage_size = in_elements(provenance.storage_size, input.dtype());
  provenance.is_conjugate = result.is_conjugate();

  // A view of an argument is another object in each call.
  static std::atomic<uint64_t> calls = 0;
  if (call == 0) call = calls.fetch_add(1, std::memory_order_relaxed) + 1;
  provenance.object = hash_combine(hash_combine(0, call), result.object);
  return provenance;
}

void Executable::report_failure(int status, const runtime::Context& context) const {
  if (status == kFuselineInterrupted) throw Interrupted();
  const int step = status - 1;
  if (const ptrdiff_t raise = step - std::ssize(plan_.steps); raise >= 0)
    throw ExecutionError(plan_.raises[raise]);
  const backend::CheckMessage& check = plan_.steps[step].checks[context.failed_check];
  fail<ExecutionError>("{}: {}{}", Origin::parse(check.operation).operation,
                       check.complaint.empty()
                           ? index_error(context.failed_value, context.failed_bound)
                           : check.complaint,
                       check.whereabouts);
}

std::vector<Datum> Executable::run(Binding& binding, const std::vector<Datum>& arguments,
                                   CallContext& call) const {
  if (regions_) return regions_->run(arguments, call);
  BufferPool& arenas = program_.arenas;
  int64_t seed = 0;
  if (lowering_.decomposer.needs_seed()) {
    seed = call.seed ? *call.seed : next_seed();
    binding.arguments.push_back(&seed);
    binding.tensors.push_back(nullptr);
  }

  const auto evaluate = [&](const IntExpr& size) { return this->evaluate(size, binding); };
  auto blocks = mapped(outputs_, [&](const Output& output) {
    std::shared_ptr<void> block = allocate_elements(output.dtype, evaluate(output.room));
    binding.arguments.push_back(block.get());
    return block;
  });

  uint64_t serial = 0;
  std::map<int, int> originals;  // By an output's place, the input that it has given way to.
  const auto view = [&](const Sym& result) {
    const int place = lowering_.decomposer.place_of(result);
    const auto inputs = std::ssize(binding.tensors);
    const Layout& layout = result.layout();
    void* data = static_cast<char*>(binding.arguments[place]) +
                 evaluate(layout.offset) * size_of(result.dtype());
    // A result that is one of the arguments stays that object.
    const auto same = place < inputs ? places_.find(result.object) : places_.end();
    const int source = same == places_.end() ? place : same->second;
    Tensor tensor(result.dtype(), mapped(layout.sizes, evaluate), mapped(layout.strides, evaluate),
                  data, place < inputs ? binding.tensors[source]->owner() : blocks[place - inputs]);
    const auto original = originals.find(place);
    if (original != originals.end()) {
      tensor.provenance = binding.tensors[original->second]->provenance;
      if (!tensor.is_same_object(*binding.tensors[original->second]))
        tensor.provenance = provenance_of(result, data, original->second, binding, serial);
    } else {
      tensor.provenance = same != places_.end()
                              ? binding.tensors[source]->provenance
                              : provenance_of(result, data, place, binding, serial);
    }
    return tensor;
  };
  for (const auto& [place, now] : changes_) {
    if (call.listener) call.listener(*binding.tensors[place], view(now));
  }

  const int64_t scratch_bytes = plan_.scratch_bytes;
  const int64_t bytes = scratch_bytes + arena_bytes(binding);
  char* memory = bytes > 0 ? static_cast<char*>(arenas.take(bytes)) : nullptr;
  runtime::Context context{.arena = memory + scratch_bytes,
                           .scratch = memory,
                           .scratch_bytes = scratch_bytes,
                           .constants = constants_.data(),
                           .threads = program_.threads,
                           .is_interrupted = interrupt_check.load(std::memory_order_relaxed)};
  const bool had_many_jobs = has_many_jobs_.load(std::memory_order_relaxed);
  const int32_t status = runtime::call(code_->entry(), &context, binding.arguments.data(),
                                       binding.sizes.data(), had_many_jobs);
  if (had_many_jobs != (context.shared_jobs > 2))
    has_many_jobs_.store(!had_many_jobs, std::memory_order_relaxed);
  if (memory) arenas.give_back(memory);
  if (status != 0) report_failure(status, context);
  if (lowering_.decomposer.needs_seed())
    call.seed = static_cast<int64_t>(seed + kSeedStep * lowering_.decomposer.draws);

  // A result must not keep all the room that its bound has taken.
  for (size_t index = 0; index < outputs_.size(); ++index) {
    const auto& [dtype, elements, room] = outputs_[index];
    if (elements == room) continue;
    std::shared_ptr<void> exact = allocate_elements(dtype, evaluate(elements));
    std::memcpy(exact.get(), blocks[index].get(), evaluate(elements) * size_of(dtype));
    binding.arguments[binding.tensors.size() + index] = exact.get();
    blocks[index] = std::move(exact);
  }

  // An output that is only a copy of an input gives way to that.
  for (const auto [place, tag_place] : lowering_.decomposer.tagged_outputs) {
    const int64_t tag = *static_cast<int64_t*>(binding.arguments[tag_place]);
    if (tag < 0) continue;
    const int64_t input = tag % Decomposer::kTagBase;
    const Tensor& original = *binding.tensors[input];
    binding.arguments[place] = static_cast<char*>(binding.arguments[input]) +
                               tag / Decomposer::kTagBase * size_of(original.dtype());
    blocks[place - binding.tensors.size()] = original.owner();
    originals[place] = static_cast<int>(input);
  }

  return mapped(lowering_.results, [&](const Arg& result) {
    return result.to_datum(std::cref(view), std::cref(evaluate));
  });
}

}  // namespace fuseline
