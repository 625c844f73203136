#pragma once

#include "formats/zip_archive.h"
#include "fuseline/formats/graph_file.h"

namespace fuseline {

/// Reads an archive from `torch.export.save`, and unpickles nothing. The graph's inputs are the
/// tensors and symbolic ints among the arguments, and its outputs what is computed of the results.
/// Written buffers are its state.
Model read_pt2(ZipArchive& archive);

}  // namespace fuseline
