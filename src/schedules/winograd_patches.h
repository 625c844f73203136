#pragma once

// Winograd's method mixes all inputs of a patch into each of its outputs, and relies on them to
// cancel. A NaN or an infinity does not, and a huge number leaves its rounding error behind. So
// patches whose inputs span too many magnitudes are found, and computed again directly.

#include "schedules/tile.h"

namespace fuseline::backend {

/// The square patches of a convolution's result, and their inputs.
class WinogradPatches {
 public:
  /// The channels of the input are taken this many at a time.
  static constexpr int64_t kChunk = 64;

  /// Of the images, and of the patches down and across each.
  static Shape count(const Convolution& convolution, int outputs);

  WinogradPatches(Emitter& emitter, const Packing& packing);

  const Layout& layout() const { return layout_; }

  /// The image, row and column of a patch.
  Shape coordinates_of(const IntExpr& patch) const;

  /// The channels from `first` on of an input of the patch `at`, or zeros in the padding.
  Strip input(const Shape& at, const IntExpr& row, const IntExpr& column,
              const IntExpr& first) const;

  /// Sums of the squares of inputs, in which each channel counts as much as its weights do.
  struct Energies {
    Register total;
    std::vector<Register> centres;  ///< The window of each output holds one of these four inputs.
  };
  Energies start_measuring() const;

  /// Adds `values` to the total. They are the channels at `channel` of some inputs.
  void measure(const Energies& energies, const std::vector<Register>& values,
               const IntExpr& channel, const Lanes& lanes) const;
  void measure_centres(const Energies& energies, const Shape& at, const IntExpr& first,
                       const IntExpr& count) const;

  /// An int64 that is 1 if the patch must be computed directly, and else 0.
  Register is_unsafe(const Energies& energies) const;

  /// Runs `body` if the flag `index` of `flags`, which `is_unsafe` gave, is set.
  void when_unsafe(const Strip& flags, const IntExpr& index,
                   const std::function<void()>& body) const;

  /// Computes the unsafe ones of `patches` directly, for the tile's width of `filters`. Output `k`
  /// of a patch takes the place of point `k` in `products`.
  void redo_unsafe(const Tile& tile, const Span& patches, const Strip& flags, const Span& filters,
                   const Strip& products) const;

 private:
  Register importance(const IntExpr& channel, const Lanes& lanes) const;
  Strip gather_weights(const Tile& tile, const Span& filters, const Span& channels) const;

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Gemm& gemm_;
  const Convolution& convolution_;
  int outputs_;
  Layout layout_;
  int64_t channels_;
  int lanes_;

  // These two are buffers, since several kernels read them.
  int zeros_;
  int importances_;
};

}  // namespace fuseline::backend
