#pragma once

#include <vector>

#include "fuseline/ir/graph.h"
#include "passes/effects.h"
#include "passes/memory_flow.h"

namespace fuseline {

/// Says which writes may reach a value, and when. A write reaches what may share the written
/// memory, and the containers that hold it. Building takes near-linear time, and a question
/// logarithmic time. Values made after the analysis count as untouched.
class AliasAnalysis {
 public:
  explicit AliasAnalysis(const Graph& graph);

  /// Any write, or only one that changes sizes, strides or the items of a list.
  enum class Change : uint8_t { kWrite, kResize };

  /// Whether any node of the graph may write it.
  bool may_be_written(const Value* value) const;
  bool may_be_resized(const Value* value) const;

  /// After its definition, where a loop's next iteration also counts.
  bool may_change_later(const Value* value, Change change) const;

  /// Between the definition of `start` and a run of `node`, which sees `start` and has an output.
  bool may_change_between(const Value* value, Change change, const Value* start,
                          const Node& node) const;

  /// Whether it, or a view or holder of it, may reach the caller.
  bool may_be_returned(const Value* value) const;

  /// Whether `node` has results, and does nothing but compute them.
  bool only_computes(const Node& node) const;

  /// Whether it also gives the same results wherever it stands, and they are never written.
  bool is_pure(const Node& node) const;

  /// Whether `node` builds or opens a container that never changes, and reads no tensor.
  bool only_refers(const Node& node) const;

  /// Records that the uses of `replaced` go to `kept`. Neither may be written from then on.
  void merge(const Value* kept, const Value* replaced);

  /// For a walk from the end of the graph: records that `value` is read, and says whether a write
  /// to it could be seen, by the reads recorded so far or after the call.
  void note_read(const Value* value);
  bool is_read(const Value* value);

 private:
  /// The positions at which a class changes, in order; or, for an exact container, the histories of
  /// its items.
  struct History {
    std::vector<uint32_t> writes;
    std::vector<uint32_t> resizes;
    std::vector<uint32_t> parts;
  };

  bool knows(const Value* value) const { return value->id() < history_of_.size(); }
  void record_writes();
  void record_container(const Value& container);
  bool changes_within(const Value* value, Change change, uint32_t first, uint32_t last) const;

  MemoryFlow flow_;
  std::vector<History> histories_;
  std::vector<uint32_t> history_of_;  ///< It is indexed by `Value::id()`.
  std::vector<bool> is_read_;         ///< It is indexed by alias class.
};

}  // namespace fuseline
