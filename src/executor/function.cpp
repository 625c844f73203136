#include "executor/function.h"

#include <chrono>

#include "support/log.h"
#include "support/stack.h"

namespace fuseline {
namespace {

thread_local Binding spare_binding;

}  // namespace

Function::Function(Graph source, Compiler& compiler, Splitting splitting)
    : source_(std::move(source)), compiler_(compiler), splitting_(splitting) {}

Function::BorrowedBinding::BorrowedBinding() : Binding(std::move(spare_binding)) {}
Function::BorrowedBinding::~BorrowedBinding() { spare_binding = std::move(*this); }

const Regions& Function::split_everywhere() {
  const std::lock_guard lock(compiling_);
  const ForkGuard guard;
  if (!stepwise_)
    stepwise_ = std::make_unique<Regions>(source_, nullptr, compiler_, Splitting::kEverywhere);
  return *stepwise_;
}

void Function::log_miss(const std::vector<Datum>& arguments) {
  if (!is_logging()) return;
  std::string reasons;
  plans_.for_each([&](const Executable& plan) {
    reasons += "\n  a plan misses: " + plan.signature().mismatch(arguments);
  });
  log_line("compiling a plan" + reasons);
}

std::unique_ptr<Executable> Function::compile(const std::vector<Datum>& arguments) {
  Variation seen = variation_;
  seen.observe(arguments);
  std::string obstacle;
  std::unique_ptr<Executable> executable;
  try {
    executable = std::make_unique<Executable>(source_, arguments, compiler_, seen, splitting_);
    // Arithmetic on the open sizes may overflow, where that on their values wraps around.
    if (Binding binding; !executable->signature().match(arguments, binding))
      fail<Unsupported>("{}", executable->signature().mismatch(arguments));
  } catch (const InternalError&) {
    throw;
  } catch (const Error& error) {
    obstacle = error.what();
    executable.reset();
  }
  if (!executable) {
    // If the call is wrong, the error now has its numbers in place of symbols.
    executable =
        std::make_unique<Executable>(source_, arguments, compiler_, Variation::fixed(), splitting_);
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
  compiler_.seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  ++compiler_.compilations;
  if (!made->signature().match(arguments, binding)) {
    fail<InternalError>("a plan does not match the call that it was made for: {}",
                        made->signature().mismatch(arguments));
  }
  const ForkGuard guard;
  return plans_.add(std::move(made));
}

}  // namespace fuseline
