#include "formats/storages.h"

#include <algorithm>

namespace fuseline {
namespace {

const char* end_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.address()) + tensor.span() * size_of(tensor.dtype());
}

}  // namespace

Tensor Storages::window(const std::string& entry, DType dtype, const Dims& sizes,
                        const Dims& strides, int64_t offset) {
  require(sizes.size() == strides.size() &&
              std::ranges::none_of(strides, [](int64_t x) { return x < 0; }),
          "a tensor needs a stride that is not negative for each size");
  const int64_t span = Tensor(dtype, sizes, strides, nullptr).span();
  if (span == 0) offset = 0;

  const int width = size_of(dtype);
  if (!storages_.contains(entry)) storages_[entry].bytes = archive_.bytes(entry);
  Storage& storage = storages_[entry];
  require(span == 0 || storage.bytes.numel() > 0,
          "it has no data, as in a model that was exported on the meta device");
  require(offset >= 0 && offset <= storage.bytes.numel() / width - span,
          "it lies outside the {} bytes of {}", storage.bytes.numel(), entry);

  const auto [window, is_new] =
      storage.windows.try_emplace({offset * width, dtype, sizes, strides});
  if (is_new) {
    void* start = static_cast<char*>(storage.bytes.address()) + offset * width;
    window->second = storage.bytes.reinterpreted(dtype, sizes, strides, offset * width,
                                                 owner_of_window(storage.bytes, start));
    window->second.provenance.is_excerpt = offset != 0;
  }
  return window->second;
}

std::set<const void*> Storages::overlapping() const {
  std::set<const void*> starts;
  for (const auto& [entry, storage] : storages_) {
    const Tensor* furthest = nullptr;
    for (const auto& [place, window] : storage.windows) {
      if (window.numel() == 0) continue;
      if (furthest && window.address() < end_of(*furthest))
        starts.insert({window.address(), furthest->address()});
      if (!furthest || end_of(window) > end_of(*furthest)) furthest = &window;
    }
  }
  return starts;
}

}  // namespace fuseline
