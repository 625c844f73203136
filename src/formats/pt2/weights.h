#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "formats/json.h"
#include "formats/zip_archive.h"

namespace fuseline::pt2 {

/// The parameters, buffers and constants of an archive. Each is a strided window on a storage,
/// which is an entry of the archive, and is read when it is first asked for.
class ArchiveWeights {
 public:
  explicit ArchiveWeights(ZipArchive& archive) : archive_(archive) {}

  /// `config` lists the weights whose storages are in `folder`.
  void add(const std::string& folder, Json config);

  /// Tied weights come as the same tensor.
  Tensor find(const std::string& name);

  /// Where those tensors start, of the ones found so far, that may share elements with another.
  std::set<const void*> overlapping() const;

 private:
  struct Storage {
    Tensor bytes;
    std::map<std::tuple<int64_t, DType, Dims, Dims>, Tensor> windows;  ///< By first byte.
  };
  struct Entry {
    std::string path;
    Json payload;
  };

  Tensor read(const Entry& entry);

  ZipArchive& archive_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, Storage> storages_;
};

}  // namespace fuseline::pt2
