#pragma once

#include <cstdint>

namespace fuseline {

/// The seed for one call of a program that draws random numbers.
int64_t next_seed();

/// Restarts the sequence of seeds that is used while there is no other source.
void manual_seed(uint64_t seed);

/// Lets a host supply the seeds. A source that returns false leaves this one to the sequence.
void set_seed_source(bool (*source)(int64_t& seed));

}  // namespace fuseline
