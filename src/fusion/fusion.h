#pragma once

#include <string>
#include <vector>

#include "fusion/nest.h"
#include "fusion/outline.h"

namespace fuseline::backend {

/// A program whose actions run nests.
struct FusedProgram : Sequence {
  std::vector<Nest> nests;

  std::string str() const;
};

/// Groups the primitives of each segment into nests. The result refers to the segments' nodes.
FusedProgram fuse(const Outline& outline);

}  // namespace fuseline::backend
