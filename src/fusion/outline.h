#pragma once

#include <deque>
#include <vector>

#include "fuseline/ir/graph.h"
#include "fusion/sequence.h"

namespace fuseline::backend {

/// Primitives without control flow between them.
struct Segment {
  Graph* graph;
  std::vector<int> buffers;  ///< The buffer of each of its inputs, and then of each output.
};

/// A program whose branches and loops have become jumps between segments.
struct Outline : Sequence {
  std::vector<Segment> segments;
  std::deque<Graph> graphs;  ///< It owns those of the segments that have been cut out.
};

/// A graph without control flow is itself the one segment, so it must outlive the result.
Outline outline_segments(Graph& primitives);

}  // namespace fuseline::backend
