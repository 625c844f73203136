#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "packing/packer.h"

namespace fuseline::backend {

/// The packed weights of a program. All its plans that ask for the same packing share one copy,
/// which lives as long as one of them does. It may be used from several threads at once.
class WeightStore {
 public:
  /// Packs on at most `threads` threads, unless the result is there already.
  PackedWeights find_or_pack(const Packing& packing, int threads);

 private:
  /// It keeps the source alive, so that the addresses in its key cannot come to mean other weights.
  struct Entry {
    Weights source;
    PackedWeights packed;
  };

  std::mutex mutex_;
  std::map<Dims, std::weak_ptr<Entry>> entries_;
};

}  // namespace fuseline::backend
