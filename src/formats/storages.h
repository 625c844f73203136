#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "formats/zip_archive.h"

namespace fuseline {

/// The entries of an archive from PyTorch that hold the elements of its tensors. Each is read once.
class Storages {
 public:
  explicit Storages(ZipArchive& archive) : archive_(archive) {}

  /// The tensor that starts `offset` elements into an entry. Equal windows are one tensor.
  Tensor window(const std::string& entry, DType dtype, const Dims& sizes, const Dims& strides,
                int64_t offset);

  /// The addresses of those windows so far that share memory with another.
  std::set<const void*> overlapping() const;

 private:
  struct Storage {
    Tensor bytes;

    /// The tensors that have been made, by their first bytes, dtypes, sizes and strides.
    std::map<std::tuple<int64_t, DType, Dims, Dims>, Tensor> windows;
  };

  ZipArchive& archive_;
  std::map<std::string, Storage> storages_;
};

}  // namespace fuseline
