#pragma once

// The numbers of the fields of `onnx.proto` that the reader uses, with a namespace for each
// message.

#include <cstdint>

namespace fuseline::onnx {

namespace model_field {
enum : uint8_t { kGraph = 7, kOperatorSets = 8, kFunctions = 25 };
}

namespace operator_set_field {
enum : uint8_t { kDomain = 1, kVersion = 2 };
}

namespace graph_field {
enum : uint8_t {
  kNodes = 1,
  kInitializers = 5,
  kInputs = 11,
  kOutputs = 12,
  kValueInfo = 13,
  kSparseInitializers = 15,
};
}

namespace function_field {
enum : uint8_t {
  kName = 1,
  kInputs = 4,
  kOutputs = 5,
  kNodes = 7,
  kOperatorSets = 9,
  kDomain = 10,
  kDefaultAttributes = 11,
  kOverload = 13,
};
}

namespace node_field {
enum : uint8_t {
  kInputs = 1,
  kOutputs = 2,
  kName = 3,
  kOperator = 4,
  kAttributes = 5,
  kDomain = 7,
  kOverload = 8,
};
}

namespace attribute_field {
enum : uint8_t {
  kName = 1,
  kFloat = 2,
  kInt = 3,
  kString = 4,
  kTensor = 5,
  kGraph = 6,
  kFloats = 7,
  kInts = 8,
  kStrings = 9,
  kType = 20,
  kReference = 21,
};
}

namespace tensor_field {
enum : uint8_t {
  kSizes = 1,
  kDType = 2,
  kFloats = 4,
  kInt32s = 5,
  kInt64s = 7,
  kName = 8,
  kRawData = 9,
  kDoubles = 10,
  kUInt64s = 11,
  kExternalData = 13,
  kIsExternal = 14,
};
}

namespace entry_field {
enum : uint8_t { kKey = 1, kValue = 2 };
}

namespace value_field {
enum : uint8_t { kName = 1, kType = 2 };
}

/// Those of a type, and then those of the message that its one field holds.
namespace type_field {
enum : uint8_t { kTensor = 1, kSequence = 4, kOptional = 9, kElement = 1, kShape = 2 };
}

/// That of a shape, and then those of each dimension.
namespace shape_field {
enum : uint8_t { kDimensions = 1, kValue = 1, kName = 2 };
}

}  // namespace fuseline::onnx
