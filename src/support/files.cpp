#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include <linux/limits.h>
#include "fuseline/support/error.h"

namespace fuseline {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Closer>;

/// Gives `file` the owner and the permissions of the file at `path`, whose status is `old`.
bool copy_access(const std::string& path, const struct stat& old, int file) {
  // Only root may give a file away. If even the group must change, the new one gets no rights.
  const bool keeps_group = fchown(file, old.st_uid, old.st_gid) == 0 ||
                           fchown(file, static_cast<uid_t>(-1), old.st_gid) == 0;
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t length = getxattr(path.c_str(), kAccessList, list.data(), list.size());
  if (length < 0) fremovexattr(file, kAccessList);
  if (length >= 0 && fsetxattr(file, kAccessList, list.data(), length, 0) != 0) return false;
  // Some file systems have no permissions, and say so.
  return fchmod(file, old.st_mode & (keeps_group ? 0777 : 0707)) == 0 || errno == EPERM ||
         errno == ENOTSUP;
}

/// Creates `temporary`, which nobody can open who cannot open the file at `path`. Null on failure.
File create_replacement(const std::string& temporary, const std::string& path) {
  struct stat old{};
  const bool replaces = stat(path.c_str(), &old) == 0;
  unlink(temporary.c_str());
  const int number =
      open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
  File file(number < 0 ? nullptr : fdopen(number, "wb"));
  return file && replaces && !copy_access(path, old, number) ? nullptr : std::move(file);
}

bool write_pieces(std::FILE* file, const std::vector<std::string_view>& pieces) {
  for (const std::string_view piece : pieces) {
    throw_if_interrupted();
    if (std::fwrite(piece.data(), 1, piece.size(), file) != piece.size()) return false;
  }
  return std::fflush(file) == 0;
}

}  // namespace

std::string read_file(const std::string& path, size_t most) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read {}: {}", path, std::strerror(errno));

  std::string bytes;
  struct stat status{};
  if (fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode)) {
    bytes.reserve(status.st_size);
  }
  std::string piece(size_t{1} << 16, '\0');
  while (const size_t count = std::fread(piece.data(), 1, piece.size(), file.get())) {
    require(count <= most - bytes.size(), "cannot read {}: it has more than {} bytes", path, most);
    bytes.append(piece, 0, count);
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

  try {
    const File file =
        is_stream ? File(std::fopen(path_.c_str(), "wb")) : create_replacement(temporary_, path_);
    if (!file || !write_pieces(file.get(), pieces) ||
        (!is_stream && fsync(fileno(file.get())) != 0))
      fail<ExecutionError>("cannot write {}: {}", path_, std::strerror(errno));
  } catch (...) {
    std::remove(temporary_.c_str());
    throw;
  }
}

PendingFile::~PendingFile() { std::remove(temporary_.c_str()); }

void PendingFile::commit() {
  if (!temporary_.empty() && std::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail<ExecutionError>("cannot write {}: {}", path_, std::strerror(errno));
  }
}

}  // namespace fuseline
