#include "support/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "support/error.h"

namespace fuseline {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Closer>;

}  // namespace

std::string read_file(const std::string& path, size_t most) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read {}: {}", path, std::strerror(errno));

  std::string bytes;
  struct stat status{};
  if (fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode)) {
    bytes.reserve(status.st_size);
  }
  char piece[1 << 16];
  while (const size_t count = std::fread(piece, 1, sizeof piece, file.get())) {
    require(count <= most - bytes.size(), "cannot read {}: it has more than {} bytes", path, most);
    bytes.append(piece, count);
  }
  if (std::ferror(file.get())) fail("cannot read {}: {}", path, std::strerror(errno));
  return bytes;
}

PendingFile::PendingFile(std::string path, const std::vector<std::string_view>& pieces)
    : path_(std::move(path)) {
  namespace fs = std::filesystem;
  // A rename would put a plain file in the place of a link, a pipe or a device.
  std::error_code ignored;
  const fs::file_status status = fs::status(path_, ignored);
  const bool is_stream = fs::exists(status) && !fs::is_regular_file(status);
  if (fs::is_regular_file(status) && fs::is_symlink(path_, ignored)) path_ = fs::canonical(path_);
  static std::atomic<int> serial;
  if (!is_stream) temporary_ = fmt::format("{}.{}-{}.partial", path_, getpid(), serial++);

  const File file(std::fopen((is_stream ? path_ : temporary_).c_str(), "wb"));
  bool written = file != nullptr;
  for (const std::string_view piece : pieces) {
    written = written && std::fwrite(piece.data(), 1, piece.size(), file.get()) == piece.size();
  }
  if (written && std::fflush(file.get()) == 0 && (is_stream || fsync(fileno(file.get())) == 0))
    return;

  const int cause = errno;
  std::remove(temporary_.c_str());
  fail<ExecutionError>("cannot write {}: {}", path_, std::strerror(cause));
}

PendingFile::~PendingFile() { std::remove(temporary_.c_str()); }

void PendingFile::commit() {
  if (!temporary_.empty() && std::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail<ExecutionError>("cannot write {}: {}", path_, std::strerror(errno));
  }
}

}  // namespace fuseline
