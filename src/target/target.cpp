#include "target/target.h"

#include <algorithm>
#include <sstream>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline::backend {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

/// The caches and cores are those of a small server. They count where the machine is not known, as
/// in a built library.
const Target kTargets[] = {
    {.name = "avx2",
     .vector_bytes = 32,
     .vector_registers = 16,
     .has_lane_masks = false,
     .has_vector_ldexp = false,
     .caches = {32 * kKiB, 512 * kKiB, 32 * kMiB},
     .l3_bytes_per_cycle = 16,
     .memory_bytes_per_cycle = 6,
     .cores = 8},
    {.name = "avx512",
     .vector_bytes = 64,
     .vector_registers = 32,
     .has_lane_masks = true,
     .has_vector_ldexp = true,
     .caches = {32 * kKiB, 1 * kMiB, 32 * kMiB},
     .l3_bytes_per_cycle = 32,
     .memory_bytes_per_cycle = 12,
     .cores = 8},
    {.name = "neon",
     .vector_bytes = 16,
     .vector_registers = 32,
     .has_lane_masks = false,
     .has_vector_ldexp = false,
     .caches = {64 * kKiB, 1 * kMiB, 32 * kMiB},
     .l3_bytes_per_cycle = 8,
     .memory_bytes_per_cycle = 3,
     .cores = 8},
};

}  // namespace

Target Target::named(std::string_view name) {
  std::vector<std::string> words;
  std::istringstream stream{std::string(name)};
  for (std::string word; std::getline(stream, word, '+');) words.push_back(word);

  const auto* base = std::ranges::find(kTargets, name.substr(0, name.find('+')), &Target::name);
  require(base != std::end(kTargets),
          "the instruction set must be one of 'avx2', 'avx512', 'neon', not '{}'", name);
  Target target = *base;
  words.erase(words.begin());
  std::vector<std::string> known;
  for (const Extension& extension : extensions()) {
    if (extension.set != target.name) continue;
    known.emplace_back(extension.name);
    if (extension.name.empty() || contains(words, known.back()))
      target.dot_products.push_back(extension.dot);
  }
  for (const std::string& word : words) {
    require(contains(known, word), "the instruction set {} has no extension '{}'", target.name,
            word);
  }
  return target;
}

bool Target::has(const Extension& extension) const {
  return extension.set == name &&
         std::ranges::count(dot_products, extension.dot.kind, &DotProduct::kind) > 0;
}

std::string Target::full_name() const {
  std::vector<std::string_view> words{name};
  for (const Extension& extension : extensions()) {
    if (has(extension) && !extension.name.empty() && !contains(words, extension.name))
      words.push_back(extension.name);
  }
  return join(words, std::identity(), "+");
}

}  // namespace fuseline::backend
