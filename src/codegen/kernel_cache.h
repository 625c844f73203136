#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline::codegen {

class CacheFolder;

/// Object files by what they were made from. They are kept in this process's memory, and in a
/// folder where there is one to trust. Nothing that goes wrong with the folder is an error.
/// Several threads may use one cache at once.
class KernelCache {
 public:
  /// The cache that `FUSELINE_CACHE_DIR` and `FUSELINE_CACHE_MB` describe now.
  KernelCache();
  ~KernelCache();

  /// A name for all of `ingredients`, this build of Fuseline and that of LLVM.
  static std::string key_of(const std::vector<std::string_view>& ingredients);

  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& object) const;

 private:
  int64_t capacity_;
  std::string path_;
  std::unique_ptr<CacheFolder> folder_;  ///< Null if there is none to trust.
};

}  // namespace fuseline::codegen
