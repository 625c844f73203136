#pragma once

// The parts of the DLPack 1.x ABI that the system's header, of version 0.6, lacks.

#include <dlpack/dlpack.h>

#include <cstdint>

namespace fuseline::python::dlpack {

constexpr uint8_t kBoolCode = 6;
constexpr uint32_t kMajorVersion = 1;

struct Version {
  uint32_t major;
  uint32_t minor;
};

/// `DLManagedTensorVersioned`.
struct ManagedTensor {
  Version version;
  void* manager;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  DLTensor tensor;
};

/// What `__dlpack_c_exchange_api__` points to. Each function returns 0, or sets a Python error.
struct ExchangeApi {
  Version version;
  void* previous;
  void* allocate;
  void* managed_from_object;
  int (*managed_to_object)(ManagedTensor* tensor, void** object);
  int (*view_object)(void* object, DLTensor* tensor);
  void* current_stream;
};

}  // namespace fuseline::python::dlpack
