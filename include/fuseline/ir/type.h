#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/datum.h"
#include "fuseline/tensor/layout.h"

namespace fuseline {

/// Sizes or strides, of which each may be unknown (`*`).
using PartialShape = std::vector<std::optional<IntExpr>>;

/// What is known of a tensor.
struct TensorType {
  std::string dtype_name;  ///< As in `Float`; empty if unknown. It may name a dtype that we lack.
  std::optional<PartialShape> sizes;
  std::optional<PartialShape> strides;
  std::optional<bool> requires_grad;
  std::string device;  ///< Empty if unknown.

  std::optional<DType> dtype() const { return find_dtype(&DTypeInfo::ir_name, dtype_name); }

  /// The layout, if all sizes are known. Unknown strides are taken to be row-major.
  std::optional<Layout> layout() const;

  bool operator==(const TensorType&) const = default;
};

/// `tensor`, laid out anew if `type` declares other strides for its sizes.
Tensor with_declared_strides(const Tensor& tensor, const TensorType& type);

/// The type of a value. Immutable and cheap to copy.
class Type {
 public:
  enum class Kind : uint8_t {
    kUntyped,  ///< The text gave no type.
    kTensor,
    kInt,
    kFloat,
    kBool,
    kComplex,
    kScalar,
    kString,
    kDevice,
    kNone,
    kList,
    kTuple,
    kDict,
    kOptional,
    kOther,  ///< Carried along by name: unions, classes, type variables.
  };

  /// A type of a kind that has no parts.
  Type(Kind kind = Kind::kUntyped) : kind_(kind) {}

  static Type tensor(TensorType details = {});
  static Type tensor(DType dtype, const Layout& layout);
  static Type opaque() { return tensor({.dtype_name = "Opaque"}); }
  static Type list(Type element);
  static Type optional(Type element);
  static Type tuple(std::vector<Type> elements);
  static Type dict(Type key, Type value);
  static Type other(std::string name, std::vector<Type> elements = {});

  /// The type of a constant. The items of a list keep only their kind.
  static Type of(const Datum& datum);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }

  const TensorType& details() const;

  /// The parts of a list, tuple, dict, optional or other type.
  const std::vector<Type>& elements() const;
  const Type& element() const { return elements().front(); }

  /// Whether a value of this type is a tensor or may contain one. An untyped value may.
  bool holds_tensor() const;

  /// Whether a value of type `other` could be a value of this type, by kinds alone.
  bool admits(const Type& other) const;

  /// This type without what it says of tensors.
  Type erased() const;

  std::string str() const;
  bool operator==(const Type& other) const;

 private:
  struct Parts;
  Type(Kind kind, Parts parts);
  const Parts& parts() const;

  Kind kind_;
  std::shared_ptr<const Parts> parts_;
};

/// The types that are written as one word.
inline constexpr std::pair<Type::Kind, std::string_view> kSimpleTypes[] = {
    {Type::Kind::kInt, "int"},         {Type::Kind::kFloat, "float"},
    {Type::Kind::kBool, "bool"},       {Type::Kind::kScalar, "Scalar"},
    {Type::Kind::kString, "str"},      {Type::Kind::kDevice, "Device"},
    {Type::Kind::kNone, "NoneType"},   {Type::Kind::kNone, "None"},
    {Type::Kind::kInt, "SymInt"},      {Type::Kind::kUntyped, "Any"},
    {Type::Kind::kComplex, "complex"},
};

}  // namespace fuseline
