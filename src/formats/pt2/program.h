#pragma once

#include "formats/graph_file.h"
#include "formats/json.h"
#include "formats/pt2/weights.h"

namespace fuseline::pt2 {

/// Imports a serialised `ExportedProgram`. Of `weights`, it reads those that the graph uses.
Model import_program(const Json& program, Weights& weights);

}  // namespace fuseline::pt2
