#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fuseline {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,

  // Primitives never see these: see `stored_dtype`.
  kUInt16,
  kUInt32,
  kComplex64,
  kComplex128,
};

/// A dtype's size, and what each format calls it.
struct DTypeInfo {
  DType dtype;
  int bytes;
  std::string_view name;              ///< As in `torch.float32`.
  std::string_view ir_name;           ///< As in `Float(2, 3)`.
  int64_t aten_code;                  ///< The value of a `ScalarType` argument.
  std::string_view safetensors_name;  ///< As in a safetensors header.
  std::string_view numpy_code;        ///< As in a `.npy` header, without the byte order.
};

inline constexpr DTypeInfo kDTypes[] = {
    {DType::kBool, 1, "bool", "Bool", 11, "BOOL", "b1"},
    {DType::kUInt8, 1, "uint8", "Byte", 0, "U8", "u1"},
    {DType::kInt8, 1, "int8", "Char", 1, "I8", "i1"},
    {DType::kInt16, 2, "int16", "Short", 2, "I16", "i2"},
    {DType::kInt32, 4, "int32", "Int", 3, "I32", "i4"},
    {DType::kInt64, 8, "int64", "Long", 4, "I64", "i8"},
    {DType::kFloat16, 2, "float16", "Half", 5, "F16", "f2"},
    {DType::kBFloat16, 2, "bfloat16", "BFloat16", 15, "BF16", "(none)"},
    {DType::kFloat32, 4, "float32", "Float", 6, "F32", "f4"},
    {DType::kFloat64, 8, "float64", "Double", 7, "F64", "f8"},
    {DType::kUInt16, 2, "uint16", "UInt16", 27, "U16", "u2"},
    {DType::kUInt32, 4, "uint32", "UInt32", 28, "U32", "u4"},
    {DType::kComplex64, 8, "complex64", "ComplexFloat", 9, "C64", "c8"},
    {DType::kComplex128, 16, "complex128", "ComplexDouble", 10, "C128", "c16"},
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr int size_of(DType dtype) { return info(dtype).bytes; }
constexpr std::string_view name_of(DType dtype) { return info(dtype).name; }

/// The dtype whose `field` is `value`, as in `find_dtype(&DTypeInfo::ir_name, "Float")`.
template <class Field, class T>
constexpr std::optional<DType> find_dtype(Field DTypeInfo::* field, const T& value) {
  for (const DTypeInfo& entry : kDTypes) {
    if (entry.*field == value) return entry.dtype;
  }
  return std::nullopt;
}

constexpr bool is_floating(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}
constexpr bool is_complex(DType dtype) { return dtype >= DType::kComplex64; }
constexpr bool is_inexact(DType dtype) { return is_floating(dtype) || is_complex(dtype); }
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && !is_inexact(dtype); }
constexpr bool is_wide_unsigned(DType dtype) {
  return dtype == DType::kUInt16 || dtype == DType::kUInt32;
}
constexpr bool is_unsigned(DType dtype) {
  return dtype <= DType::kUInt8 || is_wide_unsigned(dtype);
}
constexpr bool is_half(DType dtype) { return is_floating(dtype) && size_of(dtype) == 2; }

/// What primitives and generated code take the memory of `dtype` for: a complex number is two
/// floats, and a wide unsigned integer is a signed one with the same bits.
constexpr DType stored_dtype(DType dtype) {
  switch (dtype) {
    case DType::kUInt16: return DType::kInt16;
    case DType::kUInt32: return DType::kInt32;
    case DType::kComplex64: return DType::kFloat32;
    case DType::kComplex128: return DType::kFloat64;
    default: return dtype;
  }
}

/// The dtype of a complex number's parts. Any other dtype is its own.
constexpr DType real_dtype(DType dtype) { return is_complex(dtype) ? stored_dtype(dtype) : dtype; }

/// The narrowest complex dtype that holds `dtype`, or for integers the default.
constexpr DType complex_dtype(DType dtype) {
  return real_dtype(dtype) == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
}

/// The dtype that arithmetic on `dtype` is done in: the 16-bit floats are for storage alone.
constexpr DType computation_dtype(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

/// Whether a matmul with sums of the dtype `sums` may take an `operand` as it is. Converting that
/// changes no value.
constexpr bool widens_to(DType operand, DType sums) {
  const bool is_short =
      operand == DType::kInt8 || operand == DType::kUInt8 || operand == DType::kInt16;
  return computation_dtype(operand) == sums ||
         (is_short && (sums == DType::kInt32 || sums == DType::kFloat32));
}

/// The smallest dtype that holds both, as `torch.promote_types` has it. That refuses a wide
/// unsigned dtype beside another integer one.
constexpr DType promote_types(DType a, DType b) {
  if (a > b) return promote_types(b, a);
  if (is_complex(b)) return a == DType::kFloat64 ? DType::kComplex128 : b;
  if (is_wide_unsigned(b) && is_floating(a)) return a;
  if (a == DType::kUInt8 && b == DType::kInt8) return DType::kInt16;
  if (a == DType::kFloat16 && b == DType::kBFloat16) return DType::kFloat32;
  return b;
}

}  // namespace fuseline
