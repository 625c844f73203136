#pragma once

#include <vector>

#include "ir/graph.h"
#include "loops/nest.h"

namespace fuseline::loops {

struct FusedGraph {
  std::vector<Buffer> buffers;
  std::vector<Nest> nests;  ///< In the order in which they run.
};

/// Groups a graph of primitives into nests. The result refers to the graph's nodes.
FusedGraph fuse(const Graph& primitives);

}  // namespace fuseline::loops
