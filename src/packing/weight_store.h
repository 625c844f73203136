#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "packing/packer.h"
#include "packing/quantizer.h"

namespace fuseline::backend {

/// The packed and the quantised weights of a program. All its plans that make the same request
/// share one copy, which lives as long as one of them does. It may be used from several threads at
/// once.
class WeightStore {
 public:
  /// Each works on at most `threads` threads, unless the result is there already.
  PackedWeights find_or_pack(const Packing& packing, int threads);
  QuantizedWeights find_or_quantize(const Quantization& quantization, int threads);

 private:
  /// It keeps the source alive, so that the addresses in its key cannot come to mean other weights.
  template <class Result>
  struct Entry {
    Weights source;
    Result result;
  };

  template <class Result>
  using Entries = std::map<Dims, std::weak_ptr<Entry<Result>>>;

  template <class Result, class Make>
  std::shared_ptr<Entry<Result>> find(Entries<Result>& entries, const Weights& source, Dims key,
                                      Make make);

  std::mutex mutex_;
  Slabs memory_;
  Entries<PackedWeights> packed_;
  Entries<QuantizedWeights> quantized_;
};

}  // namespace fuseline::backend
