// A magic string, a version, the length of a header that is a Python dictionary, and the elements.

#include "formats/npy.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/literal_parser.h"

namespace fuseline {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kMostHeaderBytes = 64 << 10;

/// NumPy's other names for the dtypes, each with the code that it writes itself.
constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
    {" ? bool bool_ ", "b1"},
    {" B uint8 ubyte ", "u1"},
    {" b int8 byte ", "i1"},
    {" h int16 short ", "i2"},
    {" i int32 intc ", "i4"},
    {" l q n p int64 int int_ intp long longlong ", "i8"},
    {" e float16 half ", "f2"},
    {" f float32 single ", "f4"},
    {" d float64 float double ", "f8"},
};

/// `code` has no byte order.
std::optional<DType> dtype_of(std::string_view code) {
  const std::string word = fmt::format(" {} ", code);
  for (const auto& [names, usual] : kSynonyms) {
    if (!contains(code, ' ') && names.find(word) != std::string_view::npos) code = usual;
  }
  return code.size() == 2 ? find_dtype(&DTypeInfo::numpy_code, code) : std::nullopt;
}

/// Blanks the letters with which Python 2 marked ints and strings, as in `2L` and `u'shape'`.
std::string without_marks(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    const char before = at > 0 ? text[at - 1] : ' ';
    const char after = at + 1 < text.size() ? text[at + 1] : ' ';
    const bool marks_int = text[at] == 'L' && is_digit(before);
    const bool marks_string =
        text[at] == 'u' && (after == '\'' || after == '"') && !is_name_character(before);
    plain += marks_int || marks_string ? ' ' : text[at];
  }
  return plain;
}

std::map<std::string, Datum> parse_npy_header(std::string_view text) {
  const std::string plain = without_marks(text);
  Scanner scanner(plain, "its header");
  std::map<std::string, Datum> fields;
  scanner.expect("{");
  scanner.sequence("}", [&] {
    const std::optional<Datum> key = parse_literal(scanner, {});
    scanner.expect(":");
    const std::optional<Datum> value = parse_literal(scanner, {});
    if (!key || !value) scanner.fail_expecting("a field");
    fields[key->as<std::string>()] = *value;
  });
  for (const char* name : {"descr", "fortran_order", "shape"})
    require(fields.contains(name), "its header lacks '{}'", name);
  return fields;
}

Tensor read_contents(const InputFile& file) {
  std::string_view bytes = file.bytes();
  require(bytes.size() >= 12 && bytes.starts_with(kMagic), "it is not a .npy file");
  const int version = static_cast<unsigned char>(bytes[kMagic.size()]);
  require<Unsupported>(version >= 1 && version <= 3,
                       "version {} of the .npy format is not supported", version);
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[kMagic.size() + 2], length_bytes);
  bytes.remove_prefix(kMagic.size() + 2 + length_bytes);
  require(length <= bytes.size(), "it is cut short");
  require(length <= kMostHeaderBytes, "its header has more than {} bytes", kMostHeaderBytes);

  std::map<std::string, Datum> header = parse_npy_header(bytes.substr(0, length));
  bytes.remove_prefix(length);
  require<Unsupported>(!header["descr"].is<List>(), "arrays of records are not supported");
  const auto& code = header["descr"].as<std::string>();
  const bool has_order = contains(std::string_view("<>|="), code[0]);
  const std::optional<DType> dtype = dtype_of(std::string_view(code).substr(has_order ? 1 : 0));
  if (!dtype) fail<Unsupported>("its dtype '{}' is not supported", code);

  const Dims sizes = mapped(header["shape"].as<Tuple>().items,
                            [](const Datum& size) { return size.as<int64_t>(); });
  const int width = size_of(*dtype);
  const size_t needed = count_elements(sizes) * width;
  require(bytes.size() >= needed, "it is cut short");

  Dims strides = row_major_strides(sizes);
  if (header["fortran_order"].as<bool>()) {
    strides = row_major_strides({sizes.rbegin(), sizes.rend()});
    std::reverse(strides.begin(), strides.end());
  }
  Tensor tensor = file.tensor_at(bytes.data(), *dtype, sizes).view(sizes, strides);
  if (code[0] != '>') return tensor;
  tensor = tensor.clone();  // It may lie in the file.
  auto* data = static_cast<char*>(tensor.data());
  for (size_t offset = 0; offset < needed; offset += width) {
    std::reverse(data + offset, data + offset + width);
  }
  return tensor;
}

}  // namespace

Tensor read_npy(const InputFile& file) {
  return file.naming_errors([&] { return read_contents(file); });
}

}  // namespace fuseline
