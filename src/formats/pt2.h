#pragma once

#include "formats/input_file.h"
#include "fuseline/formats/graph_file.h"

namespace fuseline {

/// Reads an archive from `torch.export.save`, and unpickles nothing. The graph's inputs are the
/// tensors and symbolic ints among the arguments, and its outputs what is computed of the results.
/// Written buffers are its state.
Model read_pt2(const InputFile& file);

}  // namespace fuseline
