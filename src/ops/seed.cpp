#include "ops/seed.h"

#include <atomic>

#include "support/hash.h"

namespace fuseline {
namespace {

std::atomic<uint64_t> counter = 0;
std::atomic<bool (*)(int64_t&)> host_source = nullptr;

}  // namespace

int64_t next_seed() {
  const auto source = host_source.load();
  int64_t seed = 0;
  return source && source(seed) ? seed : static_cast<int64_t>(hash_combine(1, counter++));
}

void manual_seed(uint64_t seed) { counter = hash_combine(0, seed); }

void set_seed_source(bool (*source)(int64_t&)) { host_source = source; }

}  // namespace fuseline
