#include "packing/weight_store.h"

#include "fuseline/support/ranges.h"
#include "support/fork.h"

namespace fuseline::backend {
namespace {

/// `tensor`, with an owner that keeps more alive.
Tensor owned_by(const Tensor& tensor, std::shared_ptr<void> owner) {
  return tensor.reinterpreted(tensor.dtype(), tensor.sizes(), tensor.strides(), 0,
                              std::move(owner));
}

}  // namespace

/// `key` has the request's settings. The source counts by where it lies.
template <class Result, class Make>
std::shared_ptr<WeightStore::Entry<Result>> WeightStore::find(Entries<Result>& entries,
                                                              const Weights& source, Dims key,
                                                              Make make) {
  key.insert(key.begin(), std::ssize(key));
  key.push_back(static_cast<int64_t>(source.dtype()));
  for (const Tensor& part : source.parts) {
    append(key, Dims{reinterpret_cast<intptr_t>(part.address()), std::ssize(part.sizes())});
    append(key, part.sizes());
    append(key, part.strides());
  }

  const ForkGuard guard;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries, [](const auto& pair) { return pair.second.expired(); });
  std::weak_ptr<Entry<Result>>& known = entries[key];
  std::shared_ptr<Entry<Result>> entry = known.lock();
  if (!entry) known = entry = std::make_shared<Entry<Result>>(Entry<Result>{source, make()});
  return entry;
}

PackedWeights WeightStore::find_or_pack(const Packing& packing, int threads) {
  // Each plan derives the scale anew, so that counts by its values.
  Dims key{static_cast<int64_t>(packing.batch_dims), packing.width, packing.winograd,
           packing.interleave};
  for (const Scalar& factor : packing.factors()) key.push_back(static_cast<int64_t>(factor.bits()));
  const auto entry =
      find(packed_, packing.weights, key, [&] { return pack_weights(packing, memory_, threads); });
  return {owned_by(entry->result.panels, entry), entry->result.importances};
}

QuantizedWeights WeightStore::find_or_quantize(const Quantization& quantization, int threads) {
  const auto& [weights, precision, rotation, is_bounded, diffuses] = quantization;
  const auto entry = find(quantized_, {{weights}},
                          {static_cast<int64_t>(precision), rotation, is_bounded, diffuses},
                          [&] { return quantize_weights(quantization, threads); });
  QuantizedWeights result = entry->result;
  result.values = owned_by(result.values, entry);
  return result;
}

}  // namespace fuseline::backend
