#pragma once

#include <map>
#include <set>
#include <string>

#include "formats/json.h"
#include "formats/storages.h"

namespace fuseline::pt2 {

/// The parameters, buffers and constants of an archive. Each is a strided window on a storage,
/// which is an entry of the archive, and is read when it is first asked for.
class ArchiveWeights {
 public:
  explicit ArchiveWeights(ZipArchive& archive) : storages_(archive) {}

  /// `config` lists the weights whose storages are in `folder`.
  void add(const std::string& folder, Json config);

  /// Tied weights come as the same tensor.
  Tensor find(const std::string& name);

  /// Where those tensors start, of the ones found so far, that may share elements with another.
  std::set<const void*> overlapping() const { return storages_.overlapping(); }

 private:
  struct Entry {
    std::string path;
    Json payload;
  };

  Tensor read(const Entry& entry);

  std::map<std::string, Entry> entries_;
  Storages storages_;
};

}  // namespace fuseline::pt2
