#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fuseline/support/error.h"
#include "support/interrupt.h"

namespace fuseline {

/// The bytes of a file. Throws `InvalidProgram`, naming the path, if it cannot be read or has more
/// than `most`.
std::string read_file(const std::string& path, size_t most = SIZE_MAX);

/// A file that is written beside its destination and takes its place only on `commit`, so that a
/// failure leaves what was there before. It takes over that file's owner and permissions.
class PendingFile {
 public:
  PendingFile(std::string path, const std::vector<std::string_view>& pieces);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void commit();

 private:
  TemporaryMark mark_;
  std::string path_;
  std::string temporary_;
};

}  // namespace fuseline
