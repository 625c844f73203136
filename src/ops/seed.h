#pragma once

#include <cstdint>
#include <optional>

namespace fuseline {

/// The seed for one call of a program that draws random numbers.
int64_t next_seed();

/// Draw number `k` of a call is a hash of its seed plus `k` times this.
constexpr uint64_t kSeedStep = 0x9E3779B97F4A7C15;

/// Lets a host supply the seeds. Where it returns false, they differ in each process.
void set_seed_source(bool (*source)(int64_t& seed));

/// While it lives, every call on this thread gets the same seed, so that runs can be compared.
class FixedSeed {
 public:
  explicit FixedSeed(uint64_t seed);
  FixedSeed(const FixedSeed&) = delete;
  FixedSeed& operator=(const FixedSeed&) = delete;
  ~FixedSeed();

 private:
  std::optional<int64_t> outer_;
};

}  // namespace fuseline
