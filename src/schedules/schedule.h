#pragma once

#include <string>
#include <vector>

#include "loops/kernel.h"
#include "schedules/groups.h"
#include "target/target.h"

namespace fuseline::backend {

/// What to say when one of a kernel's checks fails.
struct CheckMessage {
  std::string complaint;  ///< If it is empty, an index is out of range.
  std::string operation;
  std::string whereabouts;
};

/// What a step does, for profiles and reports.
struct Work {
  std::string schedule;    ///< The name of the schedule, as in `matmul`.
  std::vector<int> nodes;  ///< The places of the ATen nodes that it computes some of, in order.
  IntExpr operations;      ///< Its arithmetic, in which a multiply-add counts as two.
  Shape bytes;             ///< How much of each parameter it reads or writes.

  IntExpr total_bytes() const;
};

/// One launch of a kernel.
struct Step {
  struct Parameter {
    int buffer;
    int64_t offset;  ///< In bytes.
  };

  int kernel;
  std::vector<Parameter> parameters;
  std::vector<CheckMessage> checks;
  Work work;
};

/// A program whose actions run steps.
struct ScheduledProgram : Sequence {
  std::vector<Kernel> kernels;  ///< No two are equal.
  std::vector<Step> steps;

  std::string str() const;

  /// The actions and then the kernels, given the text for a buffer.
  std::string steps_text(const Namer& buffer_text) const;
};

/// Gives each nest its loops, vectors and work items. A schedule that wants weights packed only
/// adds a buffer that says how. With `exact`, none may change the rounding.
ScheduledProgram schedule(GroupedProgram grouped, const Target& target, bool exact);

}  // namespace fuseline::backend
