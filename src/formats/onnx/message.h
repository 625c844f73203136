#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/onnx/fields.h"

namespace fuseline::onnx {

/// A message of a protocol buffer, whose fields are found by their numbers when they are asked for.
/// It points into the file. Damage gives a `protozero::exception`.
class Message {
 public:
  explicit Message(std::string_view bytes = {}) : bytes_(bytes) {}

  size_t size() const { return bytes_.size(); }

  // Of a field that is given twice, the last value counts.
  std::optional<int64_t> integer(int field) const;
  std::string_view text(int field) const;
  std::optional<Message> message(int field) const;

  std::vector<std::string_view> texts(int field) const;
  std::vector<Message> messages(int field) const;
  std::vector<int64_t> integers(int field) const;
  std::vector<float> floats(int field) const;

  // These visit the numbers of a repeated field, packed or not, and keep none.
  void for_each_integer(int field, const std::function<void(int64_t)>& visit) const;
  void for_each_float(int field, const std::function<void(float)>& visit) const;
  void for_each_double(int field, const std::function<void(double)>& visit) const;

 private:
  std::string_view bytes_;
};

}  // namespace fuseline::onnx
