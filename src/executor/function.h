#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "executor/plan_cache.h"
#include "ir/arguments.h"
#include "support/fork.h"

namespace fuseline {

/// A graph with its plans: a whole program, or a region of one.
class Function {
 public:
  Function(Graph source, ProgramContext& program, Splitting splitting);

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

  /// Calls `use` only if there is a plan for `given` as it is. Otherwise nothing is compiled or
  /// returned.
  template <class Use>
  std::optional<std::vector<Datum>> with_existing_plan(const std::vector<Datum>& given, Use use) {
    BorrowedBinding binding;
    const PlanCache::Lease plan = plans_.find(given, binding);
    return plan ? std::optional(use(*plan, binding, given)) : std::nullopt;
  }

  /// Makes a call, by `use` as above if it can have a plan.
  template <class Use>
  std::vector<Datum> run(const std::vector<Datum>& given, CallContext& call, Use use) {
    if (const Regions* regions = for_opaque_values(given))
      return regions->run(conform_arguments(source_, given), call);
    try {
      return with_plan(given, use);
    } catch (const MixedOverlap&) {
      if (!program_.fallback || splitting_ == Splitting::kNever) throw;
      return split(Splitting::kEverywhere).run(conform_arguments(source_, given), call);
    }
  }

  /// The way to run a call that has opaque values; null for any other.
  const Regions* for_opaque_values(const std::vector<Datum>& arguments);

  /// The passes that made `plan`. The result does not depend on this function's life.
  PassReplay replay(const Executable& plan, const std::vector<Datum>& arguments) const;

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

  const Regions& split(Splitting splitting);
  PlanCache::Lease find_or_compile(const std::vector<Datum>& arguments, Binding& binding);
  std::unique_ptr<Executable> compile(const std::vector<Datum>& arguments);
  std::unique_ptr<Executable> make_plan(const std::vector<Datum>& arguments,
                                        const Variation& variation);
  std::unique_ptr<Executable> try_to_compile(const std::vector<Datum>& arguments,
                                             const Variation& variation, std::string& obstacle);
  void log_miss(const std::vector<Datum>& arguments);

  Graph source_;
  ProgramContext& program_;
  Splitting splitting_;

  LongMutex compiling_;
  Variation variation_;  ///< Needs the lock.

  /// No attempt at a plan that also serves sizes of 0 has failed. It needs the lock.
  bool takes_zeros_ = true;

  std::map<Splitting, Regions> splits_;  ///< It needs the lock.
  PlanCache plans_;
};

}  // namespace fuseline
