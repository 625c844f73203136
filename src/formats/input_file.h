#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fuseline/formats/graph_file.h"
#include "fuseline/support/error.h"
#include "tensor/mapped_file.h"

namespace fuseline {

/// The bytes that a reader parses. A regular file is mapped, so that refusing a large one costs
/// only the pages that were looked at. A pipe is read to its end.
class InputFile {
 public:
  /// Throws `InvalidProgram`, naming the path, if it cannot be read.
  explicit InputFile(std::string path, Loading loading = Loading::kCopy);

  /// Stands for a file that holds `bytes`, which must outlive it.
  InputFile(std::string path, std::string_view bytes) : path_(std::move(path)), bytes_(bytes) {}

  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  Loading loading() const { return loading_; }
  std::string_view bytes() const { return bytes_; }

  /// The row-major tensor that starts at `start` and lies among `bytes()`: a copy, or if the
  /// loading allows and it is large, a read-only window on the file. It is aligned for `dtype`, and
  /// to `alignment`.
  Tensor tensor_at(const char* start, DType dtype, const Dims& sizes, int alignment = 1) const;

  /// Gives back the memory of a part of `bytes()` that has been read. It stays valid.
  void release(std::string_view part) const;

  /// What `parse` returns. An error gets the path in front.
  template <class Parse>
  auto naming_errors(Parse parse) const {
    try {
      return parse();
    } catch (Error& error) {
      error.add_context(path_ + ": ");
      throw;
    }
  }

 private:
  std::string path_;
  Loading loading_ = Loading::kCopy;
  std::optional<MappedFile> mapping_;
  std::string streamed_;
  std::string_view bytes_;
};

/// Does what `load_model` does, for a file that has been opened.
Model read_model(const InputFile& file, const ForeignSchemas& foreign = {});

}  // namespace fuseline
