#pragma once

#include <functional>

#include "fuseline/ir/graph.h"
#include "ops/schema.h"

namespace fuseline {

/// A variable that lasts from call to call. The first gives its value, which is at first its one
/// input; the second, of the same attribute `name`, sets it for the next call.
inline constexpr std::string_view kGetState = "prim::GetState";
inline constexpr std::string_view kSetState = "prim::SetState";

/// Whether it writes elements, rather than a container or nothing.
bool writes_tensors(const Schema& schema);

/// The tensors among the graph's constants.
std::vector<Tensor> constants_of(const Graph& graph);

/// `datum`, with copies of the tensors that lie in one of `constants`, which the caller must not
/// be able to change.
Datum detached(const Datum& datum, const std::vector<Tensor>& constants);

/// Whether one of the table's operators in `graph` writes to a tensor.
bool writes(const Graph& graph);

/// Whether the graph asks where a tensor starts within its storage, or counts from that start.
bool observes_storage(const Graph& graph);

/// Gives the tensor constants that `may_be_written` picks memory of their own, so that writing them
/// leaves the graphs that shared them as they were. Those that were one tensor stay one.
void copy_state(const Graph& graph, const std::function<bool(const Value*)>& may_be_written);

}  // namespace fuseline
