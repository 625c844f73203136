// A little-endian 64-bit length, a JSON header of that length, and the tensors' row-major bytes.

#include "formats/safetensors.h"

#include <algorithm>
#include <cstring>

#include <deque>
#include "formats/json.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "tensor/evictable_memory.h"

namespace fuseline {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadata = "__metadata__";

struct Entry {
  std::string name;
  DType dtype;
  Dims sizes;
  std::pair<int64_t, int64_t> offsets;
};

Entry read_entry(const std::string& name, const Json& fields, int64_t data_bytes) {
  const std::string& dtype_name = text_of(fields.at("dtype"));
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors_name, dtype_name);
  if (!dtype) fail<Unsupported>("the tensor '{}' has the unsupported dtype {}", name, dtype_name);

  const Dims sizes = mapped(items_of(fields.at("shape")), integer_of);
  const int64_t begin = integer_of(fields.at("data_offsets").at(0));
  const int64_t end = integer_of(fields.at("data_offsets").at(1));
  require(0 <= begin && begin <= end && end <= data_bytes, "the tensor '{}' lies outside the file",
          name);
  require(end - begin == count_elements(sizes) * size_of(*dtype),
          "the bytes of the tensor '{}' do not suit its shape", name);
  return {name, *dtype, sizes, {begin, end}};
}

struct Header {
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
  std::string_view data;
};

/// The format has no checksum, but its tensors fill the data exactly, which shows most damage.
Header parse_header(std::string_view text, std::string_view data) {
  const auto data_bytes = std::ssize(data);
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
  try {
    const Json header = parse_json(text);
    require(header.is_object(), "its header is not a JSON object");
    for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
      if (name != kMetadata) {
        entries.push_back(read_entry(name, fields, data_bytes));
        continue;
      }
      for (const auto& [key, value] : fields.items()) {
        if (value.is_string()) metadata[key] = text_of(value);
      }
    }
  } catch (const Json::exception& error) {
    fail("its header is damaged: {}", cause_of(error));
  }

  std::ranges::sort(entries, {}, &Entry::offsets);
  int64_t filled = 0;
  for (const Entry& entry : entries) {
    require(entry.offsets.first >= filled, "its tensors overlap at '{}'", entry.name);
    require(entry.offsets.first == filled, "there is a gap before the tensor '{}'", entry.name);
    filled = entry.offsets.second;
  }
  require(filled == data_bytes, "it has {} bytes after its last tensor", data_bytes - filled);
  return {entries, metadata, data};
}

Header read_header(std::string_view bytes) {
  uint64_t length = 0;
  require(bytes.size() >= sizeof length, "it is too short for a safetensors file");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  require(length <= bytes.size(), "it is cut short, or not a safetensors file");
  require(length <= kMaxHeaderBytes, "its header has more than {} bytes", kMaxHeaderBytes);
  return parse_header(bytes.substr(0, length), bytes.substr(length));
}

}  // namespace

NamedTensors read_safetensors(const InputFile& file) {
  return file.naming_errors([&] {
    const Header header = read_header(file.bytes());
    NamedTensors tensors;
    for (const Entry& entry : header.entries) {
      tensors[entry.name] =
          file.tensor_at(header.data.data() + entry.offsets.first, entry.dtype, entry.sizes);
    }
    return tensors;
  });
}

SafetensorsIndex read_safetensors_index(const InputFile& file) {
  const Header header = file.naming_errors([&] { return read_header(file.bytes()); });
  SafetensorsIndex index{.metadata = header.metadata};
  for (const Entry& entry : header.entries) index.names.insert(entry.name);
  return index;
}

PendingFile write_safetensors(const std::string& path, const NamedTensors& tensors,
                              const std::map<std::string, std::string>& metadata) {
  // Wider elements go first, which keeps every tensor aligned.
  std::vector<std::pair<std::string, Tensor>> ordered;
  for (const auto& [name, tensor] : tensors) ordered.emplace_back(name, tensor.contiguous());
  std::sort(ordered.begin(), ordered.end(), [](const auto& a, const auto& b) {
    return std::pair(-size_of(a.second.dtype()), a.first) <
           std::pair(-size_of(b.second.dtype()), b.first);
  });

  Json header = Json::object();
  if (!metadata.empty()) header[kMetadata] = metadata;
  std::vector<std::string_view> pieces(2);
  std::deque<TensorLease> leases;
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const size_t bytes = tensor.numel() * size_of(tensor.dtype());
    header[name] = {{"dtype", info(tensor.dtype()).safetensors_name},
                    {"shape", tensor.sizes()},
                    {"data_offsets", {offset, offset + bytes}}};
    pieces.emplace_back(static_cast<const char*>(leases.emplace_back(tensor).data()), bytes);
    offset += bytes;
  }

  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  pieces[1] = text;
  return {path, pieces};
}

}  // namespace fuseline
