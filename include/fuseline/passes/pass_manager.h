#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "fuseline/passes/pass_order.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::passes {

/// A named step that edits or replaces a `Unit`, and returns whether it changed anything.
template <class Unit>
struct Pass {
  std::string name;
  std::function<bool(Unit&)> run;
};

/// Whether the pass of the first name may run before the pass of the second.
using Constraint = std::function<bool(const std::string&, const std::string&)>;

/// The constraint that `first` runs before `second`.
Constraint this_before_that(std::string first, std::string second);

/// A pass failed, or a check or a hook refused its result.
class PassError : public Error {
 public:
  /// Made while `error` is being handled. Steps count from 1.
  PassError(std::string pass, std::vector<std::string> earlier, int step,
            const std::exception& error);

  std::string pass;
  std::vector<std::string> earlier;  ///< The passes that ran before it in the same step.
  std::exception_ptr cause;
};

/// What one run of a pass did.
struct PassOutcome {
  std::string name;
  bool changed;
  double seconds;
};

/// Watches a run. Any of its functions may be empty, and all but `failed` may throw.
template <class Unit>
struct Hook {
  std::function<void(const Unit&)> start;                      ///< Before the first pass.
  std::function<void(const Unit&, const PassOutcome&)> after;  ///< After each pass.
  std::function<void(PassError&)> failed;                      ///< May add to the message.
};

/// Runs passes on a `Unit`: a graph, or anything else.
template <class Unit>
struct PassManager {
  std::vector<Pass<Unit>> passes;
  std::vector<Constraint> constraints;

  /// The most times that the list runs. It ends sooner once no pass changes anything.
  int steps = 1;

  /// These throw to refuse the unit. They run before the first pass, and on request after each.
  std::vector<std::function<void(const Unit&)>> checks;
  bool run_checks_after_each_pass = false;

  std::vector<Hook<Unit>> hooks;

  /// Throws `InvalidProgram` unless `passes` meets the constraints as it stands.
  void validate_constraints() const {
    if (const auto pair = find_misordered(passes.size(), may_precede())) {
      fail("the pass '{}' must run before '{}'", passes[pair->second].name,
           passes[pair->first].name);
    }
  }

  /// The passes in the order that `run` gives them. Throws `InvalidProgram` on a cycle.
  std::vector<Pass<Unit>> ordered_passes() const {
    const PassOrder order = order_passes(passes.size(), may_precede());
    require(order.stuck.empty(), "the constraints on these passes form a cycle: {}",
            join(order.stuck, [&](size_t index) { return passes[index].name; }));
    return mapped(order.sorted, [&](size_t index) { return passes[index]; });
  }

  /// Returns whether any pass changed `unit`. From the first pass on, a failure is a `PassError`.
  bool run(Unit& unit) const {
    require(steps >= 1, "the number of steps must be at least 1, not {}", steps);
    const std::vector<Pass<Unit>> ordered = ordered_passes();
    for (const auto& check : checks) check(unit);
    for (const Hook<Unit>& hook : hooks) {
      if (hook.start) hook.start(unit);
    }

    int done = 0;
    while (done < steps && run_step(ordered, done + 1, unit)) ++done;
    return done > 0;
  }

 private:
  MayPrecede may_precede() const {
    return [this](size_t early, size_t late) {
      return all_of(constraints, [&](const Constraint& allows) {
        return allows(passes[early].name, passes[late].name);
      });
    };
  }

  bool run_step(const std::vector<Pass<Unit>>& ordered, int step, Unit& unit) const {
    bool changed = false;
    std::vector<std::string> earlier;
    for (const Pass<Unit>& pass : ordered) {
      try {
        changed |= run_pass(pass, unit);
      } catch (const std::exception& cause) {
        PassError error(pass.name, earlier, step, cause);
        for (const Hook<Unit>& hook : hooks) {
          if (hook.failed) hook.failed(error);
        }
        throw error;
      }
      earlier.push_back(pass.name);
    }
    return changed;
  }

  bool run_pass(const Pass<Unit>& pass, Unit& unit) const {
    const auto start = std::chrono::steady_clock::now();
    const bool changed = pass.run(unit);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

    // Checks come first, so that the last unit that a hook has seen is one that they accept.
    if (run_checks_after_each_pass) {
      for (const auto& check : checks) check(unit);
    }
    for (const Hook<Unit>& hook : hooks) {
      if (hook.after) hook.after(unit, {pass.name, changed, time.count()});
    }
    return changed;
  }
};

}  // namespace fuseline::passes
