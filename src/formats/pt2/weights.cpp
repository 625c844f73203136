#include "formats/pt2/weights.h"

#include "formats/pt2/schema.h"
#include "fuseline/support/ranges.h"

namespace fuseline::pt2 {
namespace {

int64_t fixed(const Json& size) { return integer_of(size.at("as_int")); }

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

Tensor ArchiveWeights::read(const Entry& entry) {
  require<Unsupported>(!entry.payload.at("use_pickle").get<bool>(),
                       "it is pickled, as a subclass of Tensor is, and Fuseline unpickles nothing");
  const Json& meta = entry.payload.at("tensor_meta");
  const TensorType type = tensor_type(meta);
  const std::optional<DType> dtype = type.dtype();
  if (!dtype) fail<Unsupported>("its dtype {} is not supported", type.dtype_name);
  const Dims sizes = mapped(items_of(meta.at("sizes")), fixed);
  const Dims strides = mapped(items_of(meta.at("strides")), fixed);
  const int64_t offset = contains(sizes, 0) ? 0 : fixed(meta.at("storage_offset"));
  return storages_.window(entry.path, *dtype, sizes, strides, offset);
}

}  // namespace fuseline::pt2
