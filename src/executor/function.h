#pragma once

#include <atomic>
#include <vector>

#include "executor/foreign.h"
#include "executor/plan_cache.h"
#include "ir/arguments.h"
#include "support/fork.h"

namespace fuseline {

/// A graph with its plans: a whole program, or a region of one.
class Function {
 public:
  Function(Graph source, Compiler& compiler, Splitting splitting);

  const Graph& source() const { return source_; }

  /// Calls `use` with the plan for `given`, its binding, and the arguments that this points into.
  template <class Use>
  auto with_plan(const std::vector<Datum>& given, Use use) {
    BorrowedBinding binding;
    if (const PlanCache::Lease plan = plans_.find(given, binding))
      return use(*plan, binding, given);
    const std::vector<Datum> conformed = conform_arguments(source_, given);
    return use(*find_or_compile(conformed, binding), binding, conformed);
  }

  /// The way to run a call that has foreign tensors; null for any other.
  const Regions* stepwise(const std::vector<Datum>& arguments) {
    return compiler_.fallback && has_foreign(arguments) ? &split_everywhere() : nullptr;
  }

  bool is_prepared(const std::vector<Datum>& arguments) {
    BorrowedBinding binding;
    return static_cast<bool>(plans_.find(arguments, binding));
  }

  PlanCache::Lease last_plan() { return plans_.last(); }

 private:
  /// Takes over the vectors of this thread's last binding, and so allocates nothing. A call that
  /// starts within another, as from a signal handler, gets vectors of its own.
  struct BorrowedBinding : Binding {
    BorrowedBinding();
    BorrowedBinding(const BorrowedBinding&) = delete;
    BorrowedBinding& operator=(const BorrowedBinding&) = delete;
    ~BorrowedBinding();
  };

  const Regions& split_everywhere();
  PlanCache::Lease find_or_compile(const std::vector<Datum>& arguments, Binding& binding);
  std::unique_ptr<Executable> compile(const std::vector<Datum>& arguments);
  void log_miss(const std::vector<Datum>& arguments);

  Graph source_;
  Compiler& compiler_;
  Splitting splitting_;

  LongMutex compiling_;
  Variation variation_;                ///< Needs the lock.
  std::unique_ptr<Regions> stepwise_;  ///< Likewise.
  PlanCache plans_;
};

}  // namespace fuseline
