// Checksums stop nearly every change to an archive's bytes. So an input may also be a JSON object
// of entries, which is changed as a tree and packed here. A string has a character for each byte
// of its entry. This serves the archives of both `torch.export` and TorchScript.

#include <zip.h>

#include <deque>
#include <random>

#include "formats/json.h"
#include "fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" size_t LLVMFuzzerMutate(char* bytes, size_t count, size_t most);

namespace fuseline {
namespace {

std::string text_form(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// An object, unless the input is not one of entries.
Json entries_of(std::string_view bytes) {
  return bytes.starts_with('{') ? Json::parse(bytes, nullptr, false) : Json();
}

/// JSON holds UTF-8, in which a byte from 128 on takes two.
std::string bytes_of(std::string_view text) {
  std::string bytes;
  for (size_t index = 0; index < text.size(); ++index) {
    const bool is_pair = (text[index] & 0x80) != 0 && index + 1 < text.size();
    bytes += is_pair ? static_cast<char>(text[index] << 6 | (text[index + 1] & 0x3f)) : text[index];
    index += is_pair;
  }
  return bytes;
}

std::string characters_for(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xc0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  return text;
}

std::string pack(const Json& entries) {
  zip_source_t* memory = zip_source_buffer_create(nullptr, 0, 0, nullptr);
  zip_source_keep(memory);
  zip_t* archive = zip_open_from_source(memory, ZIP_TRUNCATE, nullptr);
  std::deque<std::string> texts;
  for (const auto& [name, value] : entries.items()) {
    const std::string& text =
        texts.emplace_back(value.is_string() ? bytes_of(text_of(value)) : value.dump());
    zip_source_t* source = zip_source_buffer(archive, text.data(), text.size(), 0);
    const zip_int64_t index = zip_file_add(archive, name.c_str(), source, 0);
    if (index < 0) zip_source_free(source);
    zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
  }
  zip_close(archive);

  zip_stat_t status{};
  zip_source_stat(memory, &status);
  std::string bytes(status.size, '\0');
  zip_source_open(memory);
  zip_source_read(memory, bytes.data(), bytes.size());
  zip_source_free(memory);
  return bytes;
}

struct Place {
  Json* value;
  std::string_view key;
};

void collect(Json& parent, std::string_view key, std::vector<Place>& places) {
  for (auto item = parent.begin(); parent.is_structured() && item != parent.end(); ++item) {
    const std::string_view own = parent.is_object() ? item.key() : key;
    places.push_back({&*item, own});
    collect(*item, own, places);
  }
}

void mutate(Json& entries, std::mt19937 random) {
  constexpr int64_t kNumbers[] = {0,  1,  2,       3,        7,         9,
                                  65, -1, 1 << 20, 1L << 48, INT64_MAX, INT64_MIN};
  std::vector<Place> places;
  collect(entries, "", places);
  const Place place = places[random() % places.size()];
  Json& value = *place.value;
  const bool is_local = random() % 2;
  if (is_local && value.is_number()) {
    value = kNumbers[random() % std::size(kNumbers)];
  } else if (is_local && value.is_string()) {
    std::string bytes = bytes_of(text_of(value));
    const size_t count = bytes.size();
    bytes.resize(count + 32);
    bytes.resize(LLVMFuzzerMutate(bytes.data(), count, bytes.size()));
    value = characters_for(bytes);
  } else if (is_local && value.is_array() && !value.empty()) {
    const size_t index = random() % value.size();
    random() % 2 ? value.erase(index) : value.push_back(Json(value[index]));
  } else {
    // What stood under the same key elsewhere is the likeliest to get far.
    if (random() % 8) std::erase_if(places, [&](const Place& x) { return x.key != place.key; });
    value = Json(*places[random() % places.size()].value);
  }
}

}  // namespace
}  // namespace fuseline

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" size_t LLVMFuzzerCustomMutator(char* bytes, size_t count, size_t most, unsigned seed) {
  fuseline::Json entries = fuseline::entries_of({bytes, count});
  if (!entries.is_object() || entries.empty()) return LLVMFuzzerMutate(bytes, count, most);
  fuseline::mutate(entries, std::mt19937(seed));
  const std::string text = fuseline::text_form(entries);
  return text.size() <= most ? text.copy(bytes, most) : count;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
  const fuseline::Json entries = fuseline::entries_of({bytes, count});
  const bool is_tree = entries.is_object() && !entries.empty();
  fuseline::check_model(is_tree ? fuseline::pack(entries) : std::string(bytes, count));
  return 0;
}
