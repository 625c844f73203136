#pragma once

#include <memory>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

/// Places long-lived tensors side by side, so that those smaller than a huge page lie on one too.
/// Streaming weights from small pages loses a quarter of the bandwidth to the TLB.
class Slabs {
 public:
  /// Allocates as `Tensor::empty` does. The tensor may outlive this object.
  Tensor empty(DType dtype, const Dims& sizes);

 private:
  std::weak_ptr<char> slab_;
  size_t used_ = 0;
};

}  // namespace fuseline
