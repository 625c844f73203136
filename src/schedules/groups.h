#pragma once

// Neighbouring nests can form a group, which is one kernel:
//
//   for each tile, in parallel:
//     for each nest: compute those of its rows that the tile needs
//
// A producer's rows follow from its consumers' addresses, as with Halide's `compute_at`. What only
// the group uses lies in the thread's scratch memory, and so stays in its cache. Rows that two
// tiles need, as at the edges of a convolution's, are computed by both. No result depends on it.

#include <string>
#include <vector>

#include "fusion/fusion.h"
#include "target/target.h"

namespace fuseline::backend {

/// The tile `t` has `t * step + [begin, end)` of some rows or elements, as far as those exist.
struct TileRange {
  int64_t step = 0;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t length() const { return end - begin; }
  bool overlaps() const { return begin != 0 || end != step; }
};

struct Group {
  struct Member {
    IntExpr axis;
    TileRange rows;
  };

  /// A buffer of which only the present tile's elements exist.
  struct Window {
    int buffer;
    TileRange elements;
    int writer;  ///< This and `last_reader` count among the members.
    int last_reader;
  };

  int first_nest = 0;
  std::vector<Member> members;
  std::vector<Window> windows;  ///< In the order of their writers.
  IntExpr tiles;

  /// With dynamic sizes, a call that has fewer tiles than this runs the nests one by one.
  int64_t least_tiles = 0;
};

struct GroupedProgram : FusedProgram {
  std::vector<Group> groups;  ///< In order. Most nests are in none.

  std::string str() const;
};

/// Forms the groups that save time on `target`.
GroupedProgram group(FusedProgram fused, const Target& target, bool exact);

}  // namespace fuseline::backend
