#include "executor/function.h"

#include <chrono>

#include "fuseline/support/ranges.h"
#include "support/log.h"
#include "support/stack.h"

namespace fuseline {
namespace {

thread_local Binding spare_binding;

bool has_empty_among_several(const std::vector<Datum>& arguments) {
  std::vector<Tensor> tensors;
  collect_tensors(Tuple{arguments}, tensors);
  return tensors.size() > 1 && any_of(tensors, [](const Tensor& tensor) {
           return !tensor.sizes().empty() && tensor.sizes()[0] == 0;
         });
}

}  // namespace

Function::Function(Graph source, ProgramContext& program, Splitting splitting)
    : source_(std::move(source)), program_(program), splitting_(splitting) {}

Function::BorrowedBinding::BorrowedBinding() : Binding(std::move(spare_binding)) {}
Function::BorrowedBinding::~BorrowedBinding() { spare_binding = std::move(*this); }

const Regions& Function::split(Splitting splitting) {
  const std::lock_guard lock(compiling_);
  const ForkGuard guard;
  return splits_.try_emplace(splitting, source_, nullptr, program_, splitting).first->second;
}

const Regions* Function::for_opaque_values(const std::vector<Datum>& arguments) {
  if (!program_.fallback || !has_opaque(arguments)) return nullptr;
  // Where the types show which values are opaque, the work between them can form regions.
  const bool is_declared =
      any_of(source_.inputs(), [](const Value* input) { return input->type == Type::opaque(); });
  return &split(is_declared ? Splitting::kAtNodes : Splitting::kEverywhere);
}

PassReplay Function::replay(const Executable& plan, const std::vector<Datum>& arguments) const {
  return [source = std::make_shared<const Graph>(source_.clone()),
          arguments = conform_arguments(source_, arguments), backend = program_.backend,
          variation = plan.signature().variation(),
          is_split = plan.is_split()](const passes::Watcher& watcher) {
    Lowering lowering(*source, arguments, variation);
    if (is_split) return lowering.optimize(watcher);
    lowering.compile(backend, codegen::Format::kObjectPerKernel, watcher);
  };
}

void Function::log_miss(const std::vector<Datum>& arguments) {
  if (!is_logging()) return;
  std::string reasons;
  plans_.for_each([&](const Executable& plan) {
    reasons += "\n  a plan misses: " + plan.signature().mismatch(arguments);
  });
  log_line("compiling a plan" + reasons);
}

std::unique_ptr<Executable> Function::make_plan(const std::vector<Datum>& arguments,
                                                const Variation& variation) {
  try {
    return std::make_unique<Executable>(source_, arguments, program_, variation, splitting_, true);
  } catch (const Executable::NeedsSplit&) {
    return std::make_unique<Executable>(source_, arguments, program_, variation, splitting_, false);
  }
}

std::unique_ptr<Executable> Function::try_to_compile(const std::vector<Datum>& arguments,
                                                     const Variation& variation,
                                                     std::string& obstacle) {
  try {
    auto made = make_plan(arguments, variation);
    // Arithmetic on the dynamic sizes may overflow, where that on their values wraps around.
    if (Binding binding; made->signature().match(arguments, binding)) return made;
    obstacle = made->signature().mismatch(arguments);
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    obstacle = error.what();
  }
  return nullptr;
}

std::unique_ptr<Executable> Function::compile(const std::vector<Datum>& arguments) {
  Variation seen = variation_;
  seen.observe(arguments);
  std::string obstacle;
  std::unique_ptr<Executable> executable;
  // With several tensors that may each be empty, a plan for each combination would never end.
  if (takes_zeros_ && has_empty_among_several(arguments) && plans_.last()) {
    executable = try_to_compile(arguments, seen.with_zeros(), obstacle);
    takes_zeros_ = executable != nullptr;
  }
  if (!executable) executable = try_to_compile(arguments, seen, obstacle);
  if (!executable) {
    // If the call is wrong, the error now has its numbers in place of symbols.
    executable = make_plan(arguments, Variation::fixed());
    log_line("the plan has fixed sizes, because of " + obstacle);
  }
  const ForkGuard guard;
  variation_ = std::move(seen);
  return executable;
}

PlanCache::Lease Function::find_or_compile(const std::vector<Datum>& arguments, Binding& binding) {
  if (PlanCache::Lease found = plans_.find(arguments, binding)) return found;
  const std::lock_guard lock(compiling_);
  if (PlanCache::Lease found = plans_.find(arguments, binding)) return found;

  log_miss(arguments);
  const auto start = std::chrono::steady_clock::now();
  std::unique_ptr<Executable> made;
  with_large_stack([&] { made = compile(arguments); });
  program_.seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  ++program_.compilations;
  if (!made->signature().match(arguments, binding)) {
    fail<InternalError>("a plan does not match the call that it was made for: {}",
                        made->signature().mismatch(arguments));
  }
  const ForkGuard guard;
  return plans_.add(std::move(made));
}

}  // namespace fuseline
