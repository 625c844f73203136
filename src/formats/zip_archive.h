#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/input_file.h"

struct zip;

namespace fuseline {

/// The entries of a zip file. Each is held to its checksum when it is read, and what is read in all
/// is limited by the size of the file.
class ZipArchive {
 public:
  /// `file` must outlive it.
  explicit ZipArchive(const InputFile& file);
  ~ZipArchive();

  static bool is_one(std::string_view bytes) { return bytes.starts_with("PK\3\4"); }

  const std::vector<std::string>& names() const { return names_; }
  bool has(const std::string& name) const;

  /// Refuses an entry of more than `most` bytes.
  std::string text(const std::string& name, size_t most);

  /// An entry's bytes, as a vector that is aligned for any dtype. If they are stored uncompressed,
  /// they may stay in the file.
  Tensor bytes(const std::string& name);

 private:
  struct Cursor;
  struct Entry;

  Entry admit(const std::string& name, size_t most);
  void read(const Entry& entry, char* destination);

  const InputFile& file_;
  std::unique_ptr<Cursor> cursor_;
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  std::vector<std::string> names_;
  uint64_t packed_bytes_ = 0;
  uint64_t unpacked_bytes_ = 0;
};

}  // namespace fuseline
