#pragma once

#include "formats/json.h"
#include "formats/pt2/weights.h"
#include "fuseline/formats/graph_file.h"

namespace fuseline::pt2 {

/// Imports a serialised `ExportedProgram`. Of `weights`, it reads those that the graph uses.
Model import_program(const Json& program, ArchiveWeights& weights);

}  // namespace fuseline::pt2
