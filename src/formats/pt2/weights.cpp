#include "formats/pt2/weights.h"

#include "formats/pt2/schema.h"
#include "fuseline/support/ranges.h"

namespace fuseline::pt2 {
namespace {

int64_t fixed(const Json& size) { return integer_of(size.at("as_int")); }

const char* end_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.address()) + tensor.span() * size_of(tensor.dtype());
}

}  // namespace

void ArchiveWeights::add(const std::string& folder, Json config) {
  for (auto& [name, payload] : config.at("config").get_ref<Json::object_t&>()) {
    std::string path = folder + text_of(payload.at("path_name"));
    entries_[name] = {std::move(path), std::move(payload)};
  }
}

Tensor ArchiveWeights::find(const std::string& name) {
  const auto found = entries_.find(name);
  require(found != entries_.end(), "the archive lacks the weight '{}'", name);
  try {
    return read(found->second);
  } catch (Error& error) {
    error.add_context(fmt::format("the weight '{}': ", name));
    throw;
  }
}

std::set<const void*> ArchiveWeights::overlapping() const {
  std::set<const void*> starts;
  for (const auto& [path, storage] : storages_) {
    const Tensor* furthest = nullptr;
    for (const auto& [place, window] : storage.windows) {
      if (window.numel() == 0) continue;
      if (furthest && window.address() < end_of(*furthest))
        starts.insert({window.address(), furthest->address()});
      if (!furthest || end_of(window) > end_of(*furthest)) furthest = &window;
    }
  }
  return starts;
}

Tensor ArchiveWeights::read(const Entry& entry) {
  require<Unsupported>(!entry.payload.at("use_pickle").get<bool>(),
                       "it is pickled, as a subclass of Tensor is, and Fuseline unpickles nothing");
  const Json& meta = entry.payload.at("tensor_meta");
  const TensorType type = tensor_type(meta);
  const std::optional<DType> dtype = type.dtype();
  if (!dtype) fail<Unsupported>("its dtype {} is not supported", type.dtype_name);
  const Dims sizes = mapped(items_of(meta.at("sizes")), fixed);
  const Dims strides = mapped(items_of(meta.at("strides")), fixed);
  const int64_t span = Tensor(*dtype, sizes, strides, nullptr).span();
  const int64_t offset = span == 0 ? 0 : fixed(meta.at("storage_offset"));

  const int width = size_of(*dtype);
  if (!storages_.contains(entry.path)) storages_[entry.path].bytes = archive_.bytes(entry.path);
  Storage& storage = storages_[entry.path];
  require(span == 0 || storage.bytes.numel() > 0,
          "it has no data, as in a model that was exported on the meta device");
  require(offset >= 0 && offset <= storage.bytes.numel() / width - span,
          "it lies outside the {} bytes of {}", storage.bytes.numel(), entry.path);

  const auto [window, is_new] =
      storage.windows.try_emplace({offset * width, *dtype, sizes, strides});
  if (is_new) {
    void* start = static_cast<char*>(storage.bytes.address()) + offset * width;
    window->second = storage.bytes.reinterpreted(*dtype, sizes, strides, offset * width,
                                                 owner_of_window(storage.bytes, start));
    window->second.provenance.is_excerpt = offset != 0;
  }
  return window->second;
}

}  // namespace fuseline::pt2
