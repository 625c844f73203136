#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace fuseline {

/// The bytes of a file. Throws `InvalidProgram`, naming the path, if it cannot be read.
std::string read_file(const std::string& path);

/// What `parse` makes of a file's bytes. An error gets the path in front.
template <class Parse>
auto parse_file(const std::string& path, Parse parse) {
  const std::string bytes = read_file(path);
  try {
    return parse(bytes);
  } catch (Error& error) {
    error.add_context(path + ": ");
    throw;
  }
}

/// A file that is written beside its destination and takes its place only on `commit`, so that a
/// failure leaves what was there before.
class PendingFile {
 public:
  PendingFile(std::string path, const std::vector<std::string_view>& pieces);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void commit();

 private:
  std::string path_;
  std::string temporary_;
};

}  // namespace fuseline
