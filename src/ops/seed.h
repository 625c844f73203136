#pragma once

#include <cstdint>
#include <optional>

namespace fuseline {

/// The seed for one call of a program that draws random numbers.
int64_t next_seed();

/// Lets a host supply the seeds. Where it returns false, they come from a fixed sequence.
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
