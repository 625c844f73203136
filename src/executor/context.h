#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "executor/backend.h"
#include "fuseline/executor/program.h"
#include "tensor/buffer_pool.h"

namespace fuseline {

/// What all the plans of one program share, those of its regions too.
struct ProgramContext {
  explicit ProgramContext(const Options& options)
      : backend(options), threads(backend.machine.target.cores), fallback(options.fallback) {}

  Backend backend;
  int threads;  ///< The most that a call uses.
  std::shared_ptr<Fallback> fallback;
  BufferPool arenas;

  std::atomic<int64_t> compilations = 0;
  std::atomic<double> seconds = 0;
};

/// What the plans of one call share, where a program is split into regions.
struct CallContext {
  ChangeListener listener;

  /// Where the random numbers go on, so that the plans draw as if they were one.
  std::optional<int64_t> seed;
};

/// What becomes of a graph that cannot be one plan.
enum class Splitting : uint8_t {
  kAtNodes,       ///< It is split, and a branch or a loop is first tried as a region of its own.
  kInsideBlocks,  ///< It is such a region, so its blocks are split.
  kEverywhere,    ///< No plan can take all its arguments, so each node stands alone.
  kNever,         ///< It is one operator, and refused.
};

}  // namespace fuseline
