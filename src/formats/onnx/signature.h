#pragma once

// The inputs and outputs that a graph of ONNX declares.

#include <string>
#include <vector>

#include "formats/graph_builder.h"
#include "formats/onnx/message.h"
#include "formats/onnx/term.h"

namespace fuseline::onnx {

/// The declarations of the inputs that have no initialiser. The others are weights.
std::vector<Message> true_inputs(const Message& graph);

/// Adds those inputs to the builder's graph, with a named size for each named axis.
Terms declare_inputs(const Message& graph, GraphBuilder& builder);

std::vector<std::string> output_names(const Message& graph);

/// The dtype and the rank in the declaration of a tensor, as far as it gives them. Its sizes are
/// left out, since tools that make a model's axes dynamic often leave the old ones there.
Facts declared_facts(const Message& declaration);

}  // namespace fuseline::onnx
