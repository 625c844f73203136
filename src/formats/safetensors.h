#pragma once

#include <map>
#include <string>

#include "support/files.h"
#include "tensor/tensor.h"

namespace fuseline {

using NamedTensors = std::map<std::string, Tensor>;

/// Throws `InvalidProgram`, naming the file and the fault, if it is missing or damaged.
NamedTensors read_safetensors(const std::string& path);

/// The same, but large tensors are read-only windows on a `MappedFile`.
NamedTensors map_safetensors(const std::string& path);

/// The file appears when the result is committed.
PendingFile write_safetensors(const std::string& path, const NamedTensors& tensors);

}  // namespace fuseline
