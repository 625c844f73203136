#include "ops/seed.h"

#include <atomic>
#include <utility>

#include "support/hash.h"

namespace fuseline {
namespace {

std::atomic<uint64_t> counter = 0;
std::atomic<bool (*)(int64_t&)> host_source = nullptr;
thread_local std::optional<int64_t> fixed;
thread_local int sequences = 0;
thread_local std::optional<int64_t> continued;

}  // namespace

int64_t next_seed() {
  if (continued) return *continued;
  if (fixed) return *fixed;
  const auto source = host_source.load();
  int64_t seed = 0;
  return source && source(seed) ? seed : static_cast<int64_t>(hash_combine(1, counter++));
}

SeedSequence::SeedSequence() { ++sequences; }

SeedSequence::~SeedSequence() {
  if (--sequences == 0) continued.reset();
}

void continue_seeds(int64_t seed, int64_t draws) {
  if (sequences > 0) continued = static_cast<int64_t>(seed + kSeedStep * draws);
}

void set_seed_source(bool (*source)(int64_t&)) { host_source = source; }

FixedSeed::FixedSeed(uint64_t seed) : outer_(std::exchange(fixed, hash_combine(1, seed))) {}
FixedSeed::~FixedSeed() { fixed = outer_; }

}  // namespace fuseline
