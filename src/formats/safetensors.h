#pragma once

#include <map>
#include <set>
#include <string>

#include "formats/input_file.h"
#include "fuseline/tensor/tensor.h"
#include "support/files.h"

namespace fuseline {

using NamedTensors = std::map<std::string, Tensor>;

/// Throws `InvalidProgram`, naming the file and the fault, if it is damaged.
NamedTensors read_safetensors(const InputFile& file);

/// What the header of a safetensors file says, without its tensors' elements.
struct SafetensorsIndex {
  std::set<std::string> names;
  std::map<std::string, std::string> metadata;
};
SafetensorsIndex read_safetensors_index(const InputFile& file);

/// The file appears when the result is committed.
PendingFile write_safetensors(const std::string& path, const NamedTensors& tensors,
                              const std::map<std::string, std::string>& metadata = {});

}  // namespace fuseline
