#pragma once

#include <string>

#include "tensor/tensor.h"

namespace fuseline {

/// Reads NumPy's `.npy` format, in either byte order and either order of dimensions. Throws
/// `InvalidProgram`, naming the file and the fault, if it is missing or damaged.
Tensor read_npy(const std::string& path);

}  // namespace fuseline
