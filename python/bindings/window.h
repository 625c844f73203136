#pragma once

#include "bindings.h"

namespace fuseline::python {

/// Which elements of which memory a tensor of PyTorch's shows. Unlike an export by DLPack, finding
/// that out leaves a lazy clone sharing its memory, and takes a tenth of the time of asking Python.
struct Window {
  /// The tensor must be a strided one.
  static Window of(nb::handle tensor);

  bool is_that_of(nb::handle tensor) const;

  const void* address = nullptr;
  int32_t dtype = 0;
  Dims sizes;
  Dims strides;
};

}  // namespace fuseline::python
