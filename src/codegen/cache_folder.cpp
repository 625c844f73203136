#include "codegen/cache_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <llvm/Support/FileSystem.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

namespace fuseline::codegen {
namespace {

constexpr std::string_view kExtension = ".kernel";
constexpr std::string_view kPartial = ".partial";

/// This file is one byte long for each block that the others take. Appending is atomic, so it
/// counts without a lock, and the folder needs to be listed only when it is full.
constexpr char kTally[] = "kernels.tally";
constexpr int64_t kBlockBytes = 4096;

int64_t blocks_for(int64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

/// The files hold machine code, so only this user and root may be able to write them.
bool is_trusted(const struct stat& status) {
  return (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// A kernel's file, or one that a process did not finish.
bool is_own(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != CacheFolder::kKeyLength) return false;
  name.remove_prefix(CacheFolder::kKeyLength);
  return name == kExtension || (name.starts_with(kExtension) && name.ends_with(kPartial));
}

/// An open file in a folder, which is never a link. Calls on it fail if opening did.
class File {
 public:
  File(int folder, const std::string& name, int flags)
      : descriptor_(openat(folder, name.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK,
                           S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  operator int() const { return descriptor_; }

 private:
  int descriptor_;
};

bool write_all(int file, std::string_view bytes) {
  return write(file, bytes.data(), bytes.size()) == std::ssize(bytes);
}

}  // namespace

std::unique_ptr<CacheFolder> CacheFolder::open(const std::string& path, int64_t capacity) {
  if (llvm::sys::fs::create_directories(path, /*IgnoreExisting=*/true, llvm::sys::fs::owner_all))
    return nullptr;
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return nullptr;

  std::unique_ptr<CacheFolder> folder(new CacheFolder(descriptor, capacity));
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !is_trusted(status)) return nullptr;
  return folder;
}

CacheFolder::~CacheFolder() { close(folder_); }

std::string CacheFolder::read(const std::string& key) const {
  const File file(folder_, key + std::string(kExtension), O_RDONLY);
  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || !is_trusted(status) ||
      status.st_size > capacity_) {
    return "";
  }
  std::string contents(status.st_size, '\0');
  if (::read(file, contents.data(), contents.size()) != status.st_size) return "";
  futimens(file, nullptr);  // Eviction goes by this time.
  return contents;
}

void CacheFolder::write(const std::string& key, std::string_view contents) const {
  // Containers that share a folder may share process ids too.
  const std::string name = key + std::string(kExtension);
  const std::string temporary = fmt::format("{}.{:x}{}", name, std::random_device()(), kPartial);
  const File file(folder_, temporary, O_WRONLY | O_CREAT | O_EXCL);
  if (file < 0) return;

  if (write_all(file, contents) && renameat(folder_, temporary.c_str(), folder_, name.c_str()) == 0)
    return account_for(std::ssize(contents));
  unlinkat(folder_, temporary.c_str(), 0);
}

void CacheFolder::account_for(int64_t bytes) const {
  const File tally(folder_, kTally, O_WRONLY | O_CREAT | O_APPEND);
  const int64_t blocks = blocks_for(bytes);
  const int64_t total =
      write_all(tally, std::string(blocks, '\0')) ? lseek(tally, 0, SEEK_CUR) : blocks;

  // A tally that is new or cannot be kept knows nothing of the files that were there.
  if (total > blocks && total * kBlockBytes <= capacity_) return;

  // In this order, a file that comes meanwhile may be counted twice, but is never missed.
  [[maybe_unused]] const int result = ftruncate(tally, 0);
  write_all(tally, std::string(evict(), '\0'));
}

/// Returns the number of blocks that are left.
int64_t CacheFolder::evict() const {
  struct Entry {
    std::pair<time_t, long> used;
    int64_t blocks;
    std::string name;
  };
  std::vector<Entry> entries;
  int64_t total = 0;

  DIR* listing = fdopendir(openat(folder_, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!listing) return 0;
  while (const dirent* entry = readdir(listing)) {
    struct stat status{};
    if (is_own(entry->d_name) &&
        fstatat(folder_, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
      entries.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                         blocks_for(status.st_size),
                         entry->d_name});
      total += entries.back().blocks;
    }
  }
  closedir(listing);

  // A quarter is freed at once, so that the next listing is far off. Names settle ties, so that two
  // who evict at once take the same files.
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.used, entry.name); });
  for (const Entry& entry : entries) {
    if (total * kBlockBytes <= capacity_ / 4 * 3) break;
    unlinkat(folder_, entry.name.c_str(), 0);
    total -= entry.blocks;
  }
  return total;
}

}  // namespace fuseline::codegen
