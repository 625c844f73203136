#include "codegen/kernel_cache.h"

#include <link.h>
#include <llvm-c/Core.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/Support/BLAKE3.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "codegen/cache_folder.h"
#include "fuseline/support/error.h"

namespace fuseline::codegen {
namespace {

constexpr int64_t kDefaultMegabytes = 256;

/// Room for a few thousand kernels.
constexpr size_t kRememberedBytes = size_t{16} << 20;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

int64_t capacity_in_bytes() {
  const std::string text = environment("FUSELINE_CACHE_MB");
  uint32_t megabytes = kDefaultMegabytes;
  require(text.empty() || llvm::to_integer(text, megabytes, 10),
          "FUSELINE_CACHE_MB must be a whole number of megabytes, not '{}'", text);
  return int64_t{megabytes} << 20;
}

std::string folder_path() {
  if (std::string path = environment("FUSELINE_CACHE_DIR"); !path.empty()) return path;
  // XDG's rule is to ignore a relative path.
  if (const std::string base = environment("XDG_CACHE_HOME"); base.starts_with('/'))
    return base + "/fuseline";
  const std::string home = environment("HOME");
  return home.starts_with('/') ? home + "/.cache/fuseline" : "";
}

std::string digest(const std::vector<std::string_view>& pieces) {
  llvm::BLAKE3 hasher;
  for (const std::string_view piece : pieces) {
    hasher.update(std::to_string(piece.size()) + ":");
    hasher.update(llvm::StringRef(piece));
  }
  return llvm::toHex(hasher.final<CacheFolder::kKeyLength / 2>(), /*LowerCase=*/true);
}

std::string build_id_in(const char* notes, const ElfW(Phdr) & segment) {
  const uint64_t alignment = std::max<uint64_t>(segment.p_align, 4);
  for (size_t start = 0; start + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
    const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes + start);
    const size_t contents = llvm::alignTo(start + sizeof note + note.n_namesz, alignment);
    if (note.n_type == NT_GNU_BUILD_ID && std::string_view(notes + start + sizeof note) == "GNU")
      return {notes + contents, note.n_descsz};
    start = llvm::alignTo(contents + note.n_descsz, alignment);
  }
  return "";
}

/// The linker's hash of the program or library that holds `function`; empty if it has none.
template <class Function>
std::string build_id_of(Function* function) {
  struct Search {
    uintptr_t address;
    std::string id;
  } search{reinterpret_cast<uintptr_t>(function)};

  const auto visit = [](dl_phdr_info* file, size_t, void* data) {
    auto& [address, id] = *static_cast<Search*>(data);
    const llvm::ArrayRef segments(file->dlpi_phdr, file->dlpi_phnum);
    const auto holds_address = [&](const ElfW(Phdr) & segment) {
      return segment.p_type == PT_LOAD &&
             address - (file->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
    };
    if (llvm::none_of(segments, holds_address)) return 0;
    for (const ElfW(Phdr) & segment : segments) {
      if (segment.p_type == PT_NOTE)
        id +=
            build_id_in(reinterpret_cast<const char*>(file->dlpi_addr + segment.p_vaddr), segment);
    }
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.id;
}

const std::string& own_build_id() {
  static const std::string id = build_id_of(own_build_id);
  return id;
}

/// The objects that this process has met, by their paths. When it is full, it starts afresh.
class Remembered {
 public:
  /// It is never destroyed, since a thread may still be compiling when the process exits.
  static Remembered& instance() {
    static auto* remembered = new Remembered;
    return *remembered;
  }

  std::optional<std::string> find(const std::string& path) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(path);
    if (found == objects_.end()) return std::nullopt;
    return found->second;
  }

  void add(const std::string& path, const std::string& object) {
    const std::lock_guard lock(mutex_);
    if (bytes_ > kRememberedBytes) {
      objects_.clear();
      bytes_ = 0;
    }
    if (objects_.try_emplace(path, object).second) bytes_ += object.size();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::string> objects_;
  size_t bytes_ = 0;
};

}  // namespace

KernelCache::KernelCache() : capacity_(capacity_in_bytes()), path_(folder_path()) {
  // Without an identity, this build could not tell its own code from another's.
  if (capacity_ > 0 && !path_.empty() && !own_build_id().empty())
    folder_ = CacheFolder::open(path_, capacity_);
}

KernelCache::~KernelCache() = default;

std::string KernelCache::key_of(const std::vector<std::string_view>& ingredients) {
  static const std::string generator =
      digest({FUSELINE_VERSION, own_build_id(), LLVM_VERSION_STRING, build_id_of(LLVMGetVersion)});
  return digest({generator, digest(ingredients)});
}

// A file holds a checksum and then the object. The checksum covers the key too, so that a file
// under another's name counts as damaged.

std::optional<std::string> KernelCache::find(const std::string& key) const {
  if (capacity_ == 0) return std::nullopt;
  if (auto object = Remembered::instance().find(path_ + "/" + key)) return object;

  const std::string file = folder_ ? folder_->read(key) : "";
  if (file.size() <= CacheFolder::kKeyLength) return std::nullopt;
  std::string object = file.substr(CacheFolder::kKeyLength);
  if (!file.starts_with(digest({key, object}))) return std::nullopt;
  Remembered::instance().add(path_ + "/" + key, object);
  return object;
}

void KernelCache::store(const std::string& key, const std::string& object) const {
  if (capacity_ == 0) return;
  Remembered::instance().add(path_ + "/" + key, object);
  if (folder_) folder_->write(key, digest({key, object}) + object);
}

}  // namespace fuseline::codegen
