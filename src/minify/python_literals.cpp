#include "minify/python_literals.h"

#include "executor/overlap.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::minify {
namespace {

/// Larger tensors are written as their bytes.
constexpr int64_t kMostListed = 1024;

std::string dims_text(const Dims& dims) {
  return "[" + join(dims, [](int64_t value) { return std::to_string(value); }) + "]";
}

std::string element_text(const Scalar& element) {
  if (element.dtype() == DType::kBool) return element.integer() ? "True" : "False";
  return element.str();
}

std::string bytes_text(const void* data, int64_t count) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "torch.frombuffer(bytearray.fromhex(\"";
  text.reserve(text.size() + 2 * count + 64);
  for (const unsigned char byte : std::string_view(static_cast<const char*>(data), count)) {
    text.push_back(kDigits[byte >> 4]);
    text.push_back(kDigits[byte & 15]);
  }
  return std::move(text) + "\"), dtype=torch.uint8).clone()";
}

/// `count` elements in a row, from the first of `tensor` on.
std::string memory_text(const Tensor& tensor, int64_t count) {
  const std::string dtype = fmt::format("torch.{}", name_of(tensor.dtype()));
  if (count > kMostListed)
    return bytes_text(tensor.data(), count * size_of(tensor.dtype())) + ".view(" + dtype + ")";
  return fmt::format("torch.tensor([{}], dtype={})",
                     join(tensor.view({count}, {1}).values(), element_text), dtype);
}

std::string window_text(const Tensor& tensor, int64_t offset) {
  const Dims& sizes = tensor.sizes();
  if (offset >= 0) {
    return fmt::format(".as_strided({}, {}, {})", dims_text(sizes), dims_text(tensor.strides()),
                       offset);
  }
  if (tensor.strides() != row_major_strides(sizes)) return window_text(tensor, 0);
  return sizes.size() == 1 ? "" : ".view(" + dims_text(sizes) + ")";
}

}  // namespace

std::string python_string(std::string_view text) {
  std::string literal = "\"";
  for (const unsigned char c : text) {
    if (c == '"' || c == '\\' || c == '\n') {
      literal += {'\\', c == '\n' ? 'n' : static_cast<char>(c)};
    } else {
      literal += c >= ' ' && c <= '~' ? std::string(1, c) : fmt::format("\\x{:02x}", c);
    }
  }
  const bool is_ascii = all_of(text, [](unsigned char c) { return c < 0x80; });
  return is_ascii ? literal + '"' : "b" + literal + "\".decode(errors=\"replace\")";
}

std::string python_tuple(const std::vector<std::string>& items) {
  return "(" + join(items, std::identity()) + (items.size() == 1 ? ",)" : ")");
}

PythonLiterals::PythonLiterals(const std::vector<Datum>& data) {
  std::vector<Tensor> tensors;
  collect_tensors(Tuple{data}, tensors);
  const std::vector<Placement> places =
      find_overlaps(mapped(tensors, [](const Tensor& tensor) { return &tensor; }));

  // Memory is shared only as elements of one dtype.
  std::vector<int64_t> shared_elements(tensors.size());
  const auto offset_of = [&](size_t index) -> int64_t {
    const auto [first, byte] = places[index];
    const DType dtype = tensors[index].dtype();
    return dtype == tensors[first].dtype() && byte % size_of(dtype) == 0 ? byte / size_of(dtype)
                                                                         : -1;
  };
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const int first = places[index].first;
    if (first == index || offset_of(index) < 0) continue;
    shared_elements[first] = std::max(
        {shared_elements[first], tensors[first].span(), offset_of(index) + tensors[index].span()});
  }

  for (size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    const int first = places[index].first;
    if (shared_elements[index] > 0) {
      statements.push_back(
          fmt::format("memory{} = {}", index, memory_text(tensor, shared_elements[index])));
    }
    tensors_.emplace_back(
        tensor, shared_elements[first] > 0 && offset_of(index) >= 0
                    ? fmt::format("memory{}", first) + window_text(tensor, offset_of(index))
                    : memory_text(tensor, tensor.span()) + window_text(tensor, -1));
  }
}

std::string PythonLiterals::text(const Datum& datum) const {
  if (datum.is<None>()) return "None";
  if (datum.is<bool>()) return element_text(datum.as<bool>());
  if (datum.is<int64_t>()) return element_text(datum.as<int64_t>());
  if (datum.is<double>()) return element_text(datum.as<double>());
  if (datum.is<std::string>()) return python_string(datum.as<std::string>());
  if (datum.is<Device>()) return "torch.device(" + python_string(datum.as<Device>().name) + ")";
  if (datum.items()) {
    const auto items = mapped(*datum.items(), [&](const Datum& item) { return text(item); });
    if (datum.is<Dict>()) return "dict([" + join(items, std::identity()) + "])";
    return datum.is<List>() ? "[" + join(items, std::identity()) + "]" : python_tuple(items);
  }
  for (const auto& [tensor, text] : tensors_) {
    if (tensor.address() == datum.as<Tensor>().address() && datum.identical(tensor)) return text;
  }
  fail<InternalError>("the tensor {} was not announced", datum.as<Tensor>().str());
}

}  // namespace fuseline::minify
