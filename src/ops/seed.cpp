#include "ops/seed.h"

#include <pthread.h>
#include <sys/random.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "fuseline/support/error.h"
#include "support/hash.h"

namespace fuseline {
namespace {

std::atomic<bool (*)(int64_t&)> host_source = nullptr;
thread_local std::optional<int64_t> fixed;

// Each thread asks the system once and then counts. The child of a `fork` asks again.
constinit thread_local uint64_t state = 0;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { state = 0; });

int64_t unpredictable_seed() {
  if (state == 0 && getentropy(&state, sizeof state) != 0)
    fail<ExecutionError>("the system gives no random numbers: {}", std::strerror(errno));
  return static_cast<int64_t>(hash_combine(1, ++state));
}

}  // namespace

int64_t next_seed() {
  if (fixed) return *fixed;
  const auto source = host_source.load();
  int64_t seed = 0;
  return source && source(seed) ? seed : unpredictable_seed();
}

void set_seed_source(bool (*source)(int64_t&)) { host_source = source; }

FixedSeed::FixedSeed(uint64_t seed) : outer_(std::exchange(fixed, hash_combine(1, seed))) {}
FixedSeed::~FixedSeed() { fixed = outer_; }

}  // namespace fuseline
