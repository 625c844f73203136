#pragma once

#include "formats/input_file.h"

namespace fuseline {

/// Reads NumPy's `.npy` format, in either byte order and either order of dimensions. Throws
/// `InvalidProgram`, naming the file and the fault, if it is damaged.
Tensor read_npy(const InputFile& file);

}  // namespace fuseline
