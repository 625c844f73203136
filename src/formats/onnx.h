#pragma once

#include <string>
#include <vector>

#include "formats/input_file.h"

namespace fuseline {

/// Whether a file starts as the protocol buffer of an ONNX model does.
bool is_onnx(std::string_view bytes);

/// Reads an ONNX model, as a graph of ATen operators. An error names the file and the fault.
Model read_onnx(const InputFile& file);

/// The files of external data that reading the model opens.
std::vector<std::string> onnx_data_files(const InputFile& file);

}  // namespace fuseline
