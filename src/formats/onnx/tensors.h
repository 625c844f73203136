#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/input_file.h"
#include "formats/onnx/message.h"

namespace fuseline::onnx {

/// The dtype of one of ONNX's element types. One that Fuseline lacks is refused by name.
DType dtype_of_code(int64_t code);

/// Reads the tensors of a model, from its own file or from those of its external data.
class TensorReader {
 public:
  explicit TensorReader(const InputFile& model) : model_(model) {}

  Tensor read(const Message& tensor);

  std::vector<std::string> data_files() const;

 private:
  struct DataFile {
    DataFile(const std::string& path, Loading loading) : file(path, loading) {}

    InputFile file;
    uint64_t bytes_read = 0;
  };

  Tensor read_external(const Message& tensor, DType dtype, const Dims& sizes);
  DataFile& open(std::string_view location);

  const InputFile& model_;
  std::map<std::string, DataFile> files_;  ///< By their real paths.
};

}  // namespace fuseline::onnx
