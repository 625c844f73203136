#pragma once

// How operators are declared. A body is a function without captures, whose parameters say how the
// schema's arguments are read, in order; it may leave out those at the end that it ignores.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/complex_math.h"
#include "ops/notation.h"
#include "ops/operator.h"
#include "tensor/bounded_sizes.h"
#include "tensor/guards.h"

namespace fuseline::ops {

/// The four arguments `dtype`, `layout`, `device` and `pin_memory` of a factory.
struct FactoryOptions {
  std::optional<DType> dtype;
};

/// In an element-wise body, a value in the dtype of the computation that had no say in that dtype.
struct Coefficient : Sym {};

/// In an element-wise body, a bool tensor that is broadcast but not promoted.
struct Condition : Sym {};

/// Reads an invocation's arguments one after another.
class ArgumentReader {
 public:
  explicit ArgumentReader(Invocation& invocation) : invocation_(invocation) {}

  template <class T>
  using As = std::type_identity<T>;

  Tracer& read(As<Tracer>) const { return invocation_.tracer; }
  Invocation& read(As<Invocation>) const { return invocation_; }
  const Arg& read(As<Arg>) { return invocation_.arguments.at(next_++); }
  Sym read(As<Sym>);
  Coefficient read(As<Coefficient>) { return {read(As<Sym>())}; }
  Condition read(As<Condition>) { return {read(As<Sym>())}; }
  bool read(As<bool>);
  int64_t read(As<int64_t>);
  double read(As<double>);
  IntExpr read(As<IntExpr>);
  std::string read(As<std::string>);
  Device read(As<Device>);
  DType read(As<DType>);
  FactoryOptions read(As<FactoryOptions>);
  Shape read(As<Shape>);
  Dims read(As<Dims>);
  std::vector<Sym> read(As<std::vector<Sym>>);

  template <class T>
  std::optional<T> read(As<std::optional<T>>) {
    if (!invocation_.arguments.at(next_).is<None>()) return read(As<T>());
    ++next_;
    return std::nullopt;
  }

 private:
  Invocation& invocation_;
  size_t next_ = 0;
};

/// Which dtypes an element-wise operator takes, and what it computes in. The default is PyTorch's
/// promotion of its operands; 16-bit floats are computed in float32 and rounded once.
enum Promotion : uint16_t {
  kAnyType = 0,
  kFloat = 1,             ///< Integers and bools become the default float.
  kOnlyFloat = 2,         ///< Integers and bools are refused.
  kOnlyIntegral = 4,      ///< Floats are refused.
  kNotBool = 8,           ///< The promoted dtype may not be bool.
  kNoBoolOperand = 16,    ///< No operand may be bool.
  kWideScalar = 32,       ///< A lone second operand is not first rounded to a 16-bit float.
  kChecked = 64,          ///< A number that the promoted dtype cannot hold is refused.
  kExponent = 128,        ///< Among integers, the second operand may not be negative.
  kAlpha = 256,           ///< A float coefficient needs floats, and a bool one bools.
  kOneType = 512,         ///< The tensors must have one dtype, but for a 0-d coefficient.
  kRowMajor = 1024,       ///< The result is row-major, whatever the operands' strides.
  kReversed = 2048,       ///< The last operand has the first say in the result's strides.
  kFloatQuotient = 4096,  ///< One of the last two operands must be of floats.
  kHalfOverflows = 8192,  ///< Despite `kChecked`, a number may be too large for a 16-bit float.
  kLimits = 16384,  ///< The promoted dtype must hold the coefficients, without wrapping around.
};

constexpr Promotion operator|(Promotion a, Promotion b) {
  return static_cast<Promotion>(int{a} | int{b});
}

class Table {
 public:
  using Body = std::function<Arg(Invocation&)>;

  /// Holds every family of operators.
  Table();

  /// Declares the overloads in `schemas`, which share `body`.
  template <class Function>
  void add(std::string_view schemas, Function body, Traits traits = kNoTraits) {
    insert(schemas, bind(+body), traits);
  }

  /// Declares element-wise operators and their in-place forms. The `Sym` parameters of `body` are
  /// the operands, already promoted. The result gets eager's dtype and strides.
  template <class Function>
  void pointwise(std::string_view schemas, Promotion promotion, Function body) {
    insert_pointwise(schemas, promotion, roles_of(+body), bind(+body));
  }

  /// Declares the in-place form of each overload of `name`, with an underscore after it. That of a
  /// view changes the sizes and strides of `self`.
  void add_in_place(std::string_view name);

  /// The reverse: declares `name` without its underscore, as writing to a copy of `self`.
  void add_on_a_copy(std::string_view name, bool row_major);

  /// Says that `name` writes the parameters `written`, though ATen's schema does not mark them. It
  /// does so only if its bool parameter `condition` holds, where it has one.
  void mark_writes(std::string_view name, const std::vector<std::string>& written,
                   std::string_view condition = {});

  /// Says that `name` draws random numbers, unless its parameter `condition` is false or 0.
  void mark_draws(std::string_view name, std::string_view condition);

  /// Gives `traits` to the operators with the space-separated `names`, and to their in-place forms.
  void give_traits(std::string_view names, Traits traits);

  const std::vector<Operator>& overloads(std::string_view name) const;
  std::vector<const Operator*> all() const;

  enum class Role : uint8_t { kOperand, kCoefficient, kCondition, kOther };

 private:
  /// Calls a function. Braces around its arguments have them read from left to right.
  template <class Result, class... Parameters>
  struct Application {
    Application(Result (*function)(Parameters...), Parameters... arguments)
        : result(as_result(function(std::forward<Parameters>(arguments)...))) {}

    static Arg as_result(Arg value) { return value; }
    Arg result;
  };

  /// All bodies have this one type, since a `std::function` for each signature is slow to compile.
  struct ErasedBody {
    void (*function)();
    Arg (*apply)(void (*function)(), Invocation&);

    Arg operator()(Invocation& invocation) const { return apply(function, invocation); }
  };

  template <class Result, class... Parameters>
  static ErasedBody bind(Result (*function)(Parameters...)) {
    const auto apply = [](void (*erased)(), Invocation& invocation) {
      [[maybe_unused]] ArgumentReader reader(invocation);
      return Application<Result, Parameters...>{
          reinterpret_cast<Result (*)(Parameters...)>(erased),
          reader.read(ArgumentReader::As<std::decay_t<Parameters>>())...}
          .result;
    };
    return {reinterpret_cast<void (*)()>(function), apply};
  }

  template <class T>
  static constexpr Role role_of() {
    if (std::is_same_v<T, Sym> || std::is_same_v<T, std::optional<Sym>>) return Role::kOperand;
    if (std::is_same_v<T, Coefficient>) return Role::kCoefficient;
    return std::is_same_v<T, Condition> ? Role::kCondition : Role::kOther;
  }

  template <class Result, class... Parameters>
  static std::vector<Role> roles_of(Result (*)(Parameters...)) {
    std::vector<Role> roles{role_of<std::decay_t<Parameters>>()...};
    // The invocation itself, which is no argument, can only come last.
    if ((std::is_same_v<std::decay_t<Parameters>, Invocation> || ...)) roles.pop_back();
    return roles;
  }

  void insert(std::string_view schemas, const Body& body, Traits traits);
  void insert_pointwise(std::string_view schemas, Promotion promotion,
                        const std::vector<Role>& roles, const Body& body);
  void insert_in_place(const Operator& functional);
  void mark(std::string_view name, const std::vector<std::string>& written, Traits traits,
            std::string_view condition);

  std::map<std::string, std::vector<Operator>, std::less<>> operators_;
  std::string_view family_;  ///< The family that is being added.
};

/// The schema `aten::NAME(Tensor self) -> Tensor`, for each of the space-separated `names`.
std::string unary(std::string_view names);

/// The overloads `NAME.Tensor` and `NAME.Scalar`, of `self` and `other`, for each of `names`.
std::string with_tensor_or_scalar(std::string_view names);

/// `pattern` with each of the space-separated `names` in place of its `{0}`.
std::string for_each_name(std::string_view names, std::string_view pattern);

DType dtype_from_code(int64_t code);

/// PyTorch's `result_type` of tensors and numbers.
DType result_type(const std::vector<Arg>& operands, DType default_float);

/// A number or a tensor as a tensor of `dtype`. A number that `dtype` cannot hold is refused.
Sym checked_cast(Tracer& tracer, const Arg& value, DType dtype);

/// Copies `value`, broadcast and converted, into `target`, and returns that.
Sym write(const Sym& target, const Sym& value);

/// `x` with one element of each dimension that has been expanded.
Sym without_repeats(Sym x);

/// Refuses to write a tensor that has been expanded.
void require_no_repeats(const Sym& target);

/// Eager refuses to read, element by element, what it writes at another place.
void require_no_partial_overlap(const Sym& target, const Sym& source);

/// A factory's schema, from its name and its own arguments.
std::string factory(std::string_view name, std::string_view arguments, bool with_format = false);

Sym cat(std::vector<Sym> parts, int64_t dim);

/// The layout for a tensor like `layout` under a `MemoryFormat` argument; none preserves it.
Layout formatted(const Layout& layout, std::optional<int64_t> memory_format);

/// `dims` of `x` counted from the front, without repeats.
Dims wrap_dims(const Sym& x, const Dims& dims);

/// The softmax of a float32 or float64 tensor. If `safe`, a row of only -inf gives zeros.
Sym softmax(const Sym& x, int64_t dim, bool safe);

Sym repeat_interleave(const Sym& x, const IntExpr& count, std::optional<int64_t> dim);

/// A view with negative strides, which must not become visible.
Sym reversed(const Sym& x, int64_t dim);

/// The slices of `x` at `index` along `dim`, which gives way to the dimensions of `index`.
Sym pick(const Sym& x, int64_t dim, const Sym& index);

/// An argument such as a stride, with a number of at least `least` for each of `count` dimensions.
Dims per_dimension(const Dims& given, int64_t count, std::string_view what, int64_t least);

/// `torch.matmul`, with a result in the dtype of the computation.
Sym matmul(const Sym& a, const Sym& b);

/// A matmul in which `a` may be wider than `b`, which is then not converted in memory.
Sym mixed_matmul(const Sym& a, const Sym& b);

}  // namespace fuseline::ops
