#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace fuseline::codegen {

/// A folder of files by key, of bounded size, that many threads and processes may use at once
/// without locks. A failure to read or write loses that file and nothing else.
class CacheFolder {
 public:
  /// A key is this many lowercase hexadecimal digits.
  static constexpr size_t kKeyLength = 32;

  /// Makes the folder if it is missing. Null if that fails, or if another user could write to it.
  static std::unique_ptr<CacheFolder> open(const std::string& path, int64_t capacity);

  CacheFolder(const CacheFolder&) = delete;
  CacheFolder& operator=(const CacheFolder&) = delete;
  ~CacheFolder();

  /// Empty if the file is missing, or another user could have written it. After a crash, a file
  /// may hold anything.
  std::string read(const std::string& key) const;

  /// If the folder is then over its capacity, the files that were used longest ago make way.
  void write(const std::string& key, std::string_view contents) const;

 private:
  CacheFolder(int descriptor, int64_t capacity) : folder_(descriptor), capacity_(capacity) {}

  void account_for(int64_t bytes) const;
  int64_t evict() const;

  int folder_;  ///< Held open, so that the folder that was checked is the one that is used.
  int64_t capacity_;
};

}  // namespace fuseline::codegen
