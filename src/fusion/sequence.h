#pragma once

// The memory of a call and the order of its work. Each stage of the back end hands these on.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/tensor/int_expr.h"
#include "packing/packing.h"

namespace fuseline::backend {

/// Memory that kernels read or write.
struct Buffer {
  enum class Kind : uint8_t {
    kArgument,     ///< The input or output number `argument`. Inputs count first.
    kTemporary,    ///< It lives within one call.
    kConstant,     ///< The tensor `constant`.
    kPanels,       ///< The panels that `packing` asks for. Once made, they are the `constant`.
    kImportances,  ///< The importances of the channels that come with those, in the same way.
  };

  Kind kind;
  DType dtype;
  IntExpr elements;
  int argument = 0;
  Tensor constant;
  std::optional<Packing> packing;
  bool is_written = false;  ///< The program writes it in place.

  static Buffer temporary(DType dtype, const IntExpr& elements);
  static Buffer of(const Tensor& constant);

  bool is_fixed() const { return kind == Kind::kConstant && !is_written; }
  IntExpr bytes() const { return elements * size_of(dtype); }
};

/// What a call does next.
struct Action {
  enum class Kind : uint8_t {
    kRun,            ///< Runs the segment, nest or step `number`, according to the stage.
    kAssign,         ///< Gives the runtime symbol `symbol` the `value`.
    kLoad,           ///< Gives it the int64 that lies `value` bytes into `buffer`.
    kReserve,        ///< Does nothing, but `buffer` must exist from here on.
    kLabel,          ///< Marks the place that jumps to `number` go to.
    kJump,           ///< Goes forward to the label `number`.
    kJumpIfNot,      ///< Does so unless the bool that lies `value` bytes into `buffer` is true.
    kJumpIfAtLeast,  ///< Does so if `symbol` is at least `value`.
    kRepeat,         ///< Goes back to the label `number`, unless the call is interrupted.
    kRaise,          ///< Fails with the message `number`.
  };

  Kind kind;
  int number = 0;
  IntExpr symbol;
  IntExpr value;
  int buffer = -1;
};

struct Sequence {
  std::vector<Buffer> buffers;
  std::vector<Action> actions;
  Shape runtime_symbols;            ///< Kernels find their values after those of the sizes.
  std::vector<std::string> raises;  ///< The messages of `kRaise`.

  int add_buffer(Buffer buffer);

  /// The symbols whose values a kernel is given.
  Shape with_runtime_symbols(Shape sizes) const;

  /// A line for each buffer.
  std::string buffers_text() const;

  /// The lines of the actions, given the text for what a `kRun` runs and for a buffer.
  using Namer = std::function<std::string(int)>;
  std::string actions_text(const Namer& run_text, const Namer& buffer_text) const;
};

/// How a buffer is printed until it has a place in memory.
std::string buffer_name(int buffer);

}  // namespace fuseline::backend
