#include "formats/onnx/tensors.h"

#include <charconv>
#include <cstring>
#include <filesystem>

#include "fuseline/support/ranges.h"

namespace fuseline::onnx {
namespace {

namespace fs = std::filesystem;

/// ONNX's element types, by their numbers.
constexpr std::string_view kElementTypes[] = {
    "undefined",      "float32",    "uint8",          "int8",       "uint16",    "int16",
    "int32",          "int64",      "string",         "bool",       "float16",   "float64",
    "uint32",         "uint64",     "complex64",      "complex128", "bfloat16",  "float8e4m3fn",
    "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",      "int4",      "float4e2m1",
    "float8e8m0",     "uint2",      "int2",           "float6e2m3", "float6e3m2"};

/// Tensors may overlap in a file, but not so much that their copies would exhaust the memory.
constexpr uint64_t kMostOverlap = 4;
constexpr uint64_t kFreeOverlapBytes = 256 << 20;

/// Elements that are listed as numbers. Those of 16-bit floats are their bits.
Tensor read_listed(const Message& message, DType dtype, const Dims& sizes) {
  const DType part = real_dtype(dtype);
  const int64_t elements = count_elements(sizes);
  require(static_cast<uint64_t>(elements) <= message.size(),
          "it has fewer elements than its sizes say");
  const int64_t count = elements * (is_complex(dtype) ? 2 : 1);
  const Tensor tensor = Tensor::empty_weight(dtype, sizes, row_major_strides(sizes));
  int64_t stored = 0;
  const auto store = [&](auto number) {
    require(stored < count, "it has more elements than its sizes say");
    std::memcpy(static_cast<char*>(tensor.address()) + stored++ * size_of(part), &number,
                std::min<size_t>(size_of(part), sizeof(number)));
  };
  if (part == DType::kFloat32) {
    message.for_each_float(tensor_field::kFloats, store);
  } else if (part == DType::kFloat64) {
    message.for_each_double(tensor_field::kDoubles, store);
  } else if (part == DType::kUInt32) {
    message.for_each_integer(tensor_field::kUInt64s, store);
  } else {
    message.for_each_integer(dtype == DType::kInt64 ? tensor_field::kInt64s : tensor_field::kInt32s,
                             store);
  }
  require(stored == count, "it has fewer elements than its sizes say");
  return tensor;
}

uint64_t byte_count_in(std::string_view text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && end == text.data() + text.size(),
          "the offset or the length of its external data is not a number");
  return number;
}

bool lies_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

DType dtype_of_code(int64_t code) {
  require<Unsupported>(code >= 0 && code < std::ssize(kElementTypes),
                       "the element type {} is unknown", code);
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::name, kElementTypes[code]);
  if (!dtype) fail<Unsupported>("the dtype {} is not supported", kElementTypes[code]);
  return *dtype;
}

Tensor TensorReader::read(const Message& message) {
  const DType dtype = dtype_of_code(message.integer(tensor_field::kDType).value_or(0));
  const Dims sizes = message.integers(tensor_field::kSizes);
  const std::string_view raw = message.text(tensor_field::kRawData);
  const int64_t bytes = count_elements(sizes) * size_of(dtype);
  if (message.integer(tensor_field::kIsExternal) == 1) return read_external(message, dtype, sizes);
  if (raw.empty()) return read_listed(message, dtype, sizes);
  require(std::ssize(raw) == bytes, "it has {} bytes, and its sizes need {}", raw.size(), bytes);
  return model_.tensor_at(raw.data(), dtype, sizes);
}

Tensor TensorReader::read_external(const Message& tensor, DType dtype, const Dims& sizes) {
  std::map<std::string_view, std::string_view> entries{{"offset", "0"}};
  for (const Message& entry : tensor.messages(tensor_field::kExternalData))
    entries[entry.text(entry_field::kKey)] = entry.text(entry_field::kValue);
  const uint64_t count = count_elements(sizes) * size_of(dtype);
  require(!entries.contains("length") || byte_count_in(entries["length"]) == count,
          "the length of its external data is not the {} bytes that its sizes need", count);

  auto& [file, bytes_read] = open(entries["location"]);
  const uint64_t offset = byte_count_in(entries["offset"]);
  const uint64_t size = file.bytes().size();
  require(offset <= size && count <= size - offset, "it lies outside the {} bytes of {}", size,
          file.path());
  bytes_read += count;
  require(bytes_read <= kFreeOverlapBytes + kMostOverlap * size,
          "the tensors of {} take over {} times its size", file.path(), kMostOverlap);
  return count == 0 ? Tensor::empty(dtype, sizes)
                    : file.tensor_at(file.bytes().data() + offset, dtype, sizes);
}

// In a cache of downloads, the model and its data are both links into one other folder.
TensorReader::DataFile& TensorReader::open(std::string_view location) {
  std::error_code error;
  const fs::path model = fs::absolute(model_.path(), error);
  const fs::path relative(location);
  require(!contains(location, '\0') && relative.is_relative() && !contains(relative, ".."),
          "its external data must lie in the model's folder, and '{}' does not", location);

  const fs::path real = fs::canonical(model.parent_path() / relative, error);
  require(!error && fs::is_regular_file(real, error),
          "its external data, '{}', is not a file beside the model", location);
  const bool is_own =
      any_of(std::array{fs::canonical(model.parent_path(), error),
                        fs::canonical(model, error).parent_path()},
             [&](const fs::path& folder) { return !folder.empty() && lies_within(real, folder); });
  require(is_own, "its external data must lie in the model's folder, and '{}' is a link out of it",
          location);
  return files_.try_emplace(real.string(), real.string(), model_.loading()).first->second;
}

std::vector<std::string> TensorReader::data_files() const {
  return mapped(files_, [](const auto& entry) { return entry.first; });
}

}  // namespace fuseline::onnx
