// A little-endian 64-bit length, a JSON header of that length, and the tensors' row-major bytes.

#include "formats/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "tensor/mapped_file.h"

namespace fuseline {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int kMaxHeaderDepth = 8;

/// Smaller tensors are copied out of a mapped file, which aligns them to a cache line.
constexpr size_t kLeastMappedBytes = 64 << 10;

/// `file`, unless it is null, is what `data` lies in.
Tensor read_tensor(const std::string& name, const json& entry, std::string_view data,
                   const MappedFile* file) {
  const auto dtype_name = entry.at("dtype").get<std::string>();
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors_name, dtype_name);
  if (!dtype) fail<Unsupported>("the tensor '{}' has the unsupported dtype {}", name, dtype_name);

  const auto sizes = entry.at("shape").get<Dims>();
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  require(begin <= end && end <= data.size(), "the tensor '{}' lies outside the file", name);
  require(end - begin == static_cast<uint64_t>(count_elements(sizes) * size_of(*dtype)),
          "the bytes of the tensor '{}' do not suit its shape", name);

  const char* start = data.data() + begin;
  const bool is_aligned = reinterpret_cast<uintptr_t>(start) % size_of(*dtype) == 0;
  if (file && is_aligned && end - begin >= kLeastMappedBytes)
    return file->tensor_at(start, *dtype, sizes);
  Tensor tensor = Tensor::empty(*dtype, sizes);
  std::memcpy(tensor.data(), start, end - begin);
  if (file) release_pages(file->tensor_at(start, *dtype, sizes));
  return tensor;
}

NamedTensors read_contents(std::string_view bytes, const MappedFile* file) {
  uint64_t length = 0;
  require(bytes.size() >= sizeof length, "it is too short for a safetensors file");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  require(length <= std::min<uint64_t>(bytes.size(), kMaxHeaderBytes),
          "it is cut short, or not a safetensors file");

  const std::string_view data = bytes.substr(length);
  NamedTensors tensors;
  try {
    const json header =
        json::parse(bytes.substr(0, length), [](int depth, json::parse_event_t, json&) {
          require(depth <= kMaxHeaderDepth, "its header is nested too deep");
          return true;
        });
    require(header.is_object(), "its header is not a JSON object");
    uint64_t total = 0;
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const Tensor& tensor = tensors[name] = read_tensor(name, entry, data, file);
      total += tensor.numel() * size_of(tensor.dtype());
      require(total <= data.size(), "its tensors overlap");
    }
  } catch (const json::exception& error) {
    fail("its header is damaged: {}", error.what());
  }
  return tensors;
}

}  // namespace

NamedTensors read_safetensors(const std::string& path) {
  return parse_file(path, [](std::string_view bytes) { return read_contents(bytes, nullptr); });
}

NamedTensors map_safetensors(const std::string& path) {
  const MappedFile file(path);
  try {
    return read_contents(file.bytes(), &file);
  } catch (Error& error) {
    error.add_context(path + ": ");
    throw;
  }
}

PendingFile write_safetensors(const std::string& path, const NamedTensors& tensors) {
  // Wider elements go first, which keeps every tensor aligned.
  std::vector<std::pair<std::string, Tensor>> ordered;
  for (const auto& [name, tensor] : tensors) ordered.emplace_back(name, tensor.contiguous());
  std::sort(ordered.begin(), ordered.end(), [](const auto& a, const auto& b) {
    return std::pair(-size_of(a.second.dtype()), a.first) <
           std::pair(-size_of(b.second.dtype()), b.first);
  });

  json header = json::object();
  std::vector<std::string_view> pieces(2);
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const size_t bytes = tensor.numel() * size_of(tensor.dtype());
    header[name] = {{"dtype", info(tensor.dtype()).safetensors_name},
                    {"shape", tensor.sizes()},
                    {"data_offsets", {offset, offset + bytes}}};
    pieces.emplace_back(static_cast<const char*>(tensor.data()), bytes);
    offset += bytes;
  }

  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  pieces[1] = text;
  return {path, pieces};
}

}  // namespace fuseline
