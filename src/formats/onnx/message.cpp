#include "formats/onnx/message.h"

#include <protozero/pbf_reader.hpp>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::onnx {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;

constexpr size_t kMostRepeats = 1 << 20;

template <class T>
void add_repeat(std::vector<T>& items, T item) {
  require(items.size() < kMostRepeats, "one of its lists has more than {} items", kMostRepeats);
  items.push_back(item);
}

/// `one` reads a number of the wire type `type`, and `packed` a run of them.
template <class Visit>
void for_each_number(std::string_view bytes, int field, pbf_wire_type type, auto one, auto packed,
                     const Visit& visit) {
  for (pbf_reader reader(bytes.data(), bytes.size()); reader.next(field);) {
    if (reader.wire_type() == type) {
      visit(std::invoke(one, reader));
    } else if (reader.wire_type() == pbf_wire_type::length_delimited) {
      for (const auto number : std::invoke(packed, reader)) visit(number);
    } else {
      reader.skip();
    }
  }
}

}  // namespace

void Message::for_each_integer(int field, const std::function<void(int64_t)>& visit) const {
  for_each_number(bytes_, field, pbf_wire_type::varint, &pbf_reader::get_int64,
                  &pbf_reader::get_packed_int64, visit);
}

void Message::for_each_float(int field, const std::function<void(float)>& visit) const {
  for_each_number(bytes_, field, pbf_wire_type::fixed32, &pbf_reader::get_float,
                  &pbf_reader::get_packed_float, visit);
}

void Message::for_each_double(int field, const std::function<void(double)>& visit) const {
  for_each_number(bytes_, field, pbf_wire_type::fixed64, &pbf_reader::get_double,
                  &pbf_reader::get_packed_double, visit);
}

std::vector<int64_t> Message::integers(int field) const {
  std::vector<int64_t> numbers;
  for_each_integer(field, [&](int64_t number) { add_repeat(numbers, number); });
  return numbers;
}

std::vector<float> Message::floats(int field) const {
  std::vector<float> numbers;
  for_each_float(field, [&](float number) { add_repeat(numbers, number); });
  return numbers;
}

std::vector<std::string_view> Message::texts(int field) const {
  std::vector<std::string_view> found;
  pbf_reader reader(bytes_.data(), bytes_.size());
  while (reader.next(field, pbf_wire_type::length_delimited)) {
    const protozero::data_view view = reader.get_view();
    add_repeat(found, std::string_view(view.data(), view.size()));
  }
  return found;
}

std::vector<Message> Message::messages(int field) const {
  return mapped(texts(field), [](std::string_view bytes) { return Message(bytes); });
}

std::optional<int64_t> Message::integer(int field) const {
  std::optional<int64_t> last;
  for_each_integer(field, [&](int64_t number) { last = number; });
  return last;
}

std::string_view Message::text(int field) const {
  const std::vector<std::string_view> all = texts(field);
  return all.empty() ? std::string_view() : all.back();
}

std::optional<Message> Message::message(int field) const {
  const std::vector<Message> all = messages(field);
  require(all.size() <= 1, "one of its messages comes in {} parts", all.size());
  return all.empty() ? std::nullopt : std::optional(all[0]);
}

}  // namespace fuseline::onnx
