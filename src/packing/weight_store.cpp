#include "packing/weight_store.h"

#include "fuseline/support/ranges.h"
#include "support/fork.h"

namespace fuseline::backend {
namespace {

/// Each plan derives the scale anew, so that counts by its values, and the rest by where it lies.
Dims key_of(const Packing& packing) {
  const Weights& weights = packing.weights;
  Dims key{static_cast<int64_t>(weights.dtype()), static_cast<int64_t>(packing.batch_dims),
           packing.width, packing.winograd, std::ssize(weights.parts)};
  for (const Tensor& part : weights.parts) {
    append(key, Dims{reinterpret_cast<intptr_t>(part.address()), std::ssize(part.sizes())});
    append(key, part.sizes());
    append(key, part.strides());
  }
  for (const Scalar& factor : packing.factors()) key.push_back(static_cast<int64_t>(factor.bits()));
  return key;
}

}  // namespace

PackedWeights WeightStore::find_or_pack(const Packing& packing, int threads) {
  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& pair) { return pair.second.expired(); });
  std::weak_ptr<Entry>& known = entries_[key_of(packing)];
  std::shared_ptr<Entry> entry = known.lock();
  if (!entry)
    known = entry = std::make_shared<Entry>(Entry{packing.weights, pack_weights(packing, threads)});

  const auto& [panels, importances] = entry->packed;
  return {{panels.dtype(), panels.sizes(), panels.strides(), panels.data(), entry}, importances};
}

}  // namespace fuseline::backend
