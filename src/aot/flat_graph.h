#pragma once

#include <string>
#include <vector>

#include "aot/size_space.h"
#include "fuseline/aot/build.h"

namespace fuseline::aot {

/// A number that a run is given: a dynamic size, an int or a bool.
struct DynamicSize {
  std::string name;
  std::string identifier;  ///< Its name in C.
  IntExpr::Range range;
  int64_t typical;
};

/// A buffer that a run is given. A number that is not a dynamic size has no dimensions.
struct Port {
  std::string name;
  std::string identifier;  ///< Its name in C.
  DType dtype;
  Shape sizes;  ///< An output's are those that it has at the typical sizes.
  bool is_float_input = false;
  bool is_written = false;
  int64_t most_elements = 0;

  std::string numbered;  ///< An output's identifier by its place, if that is not its own.
  std::vector<bool>
      is_bound;  ///< For each of an output's sizes, whether the data may make it less.
};

/// A graph as C can call it. It takes row-major tensors, floats and bounded ints, and last the
/// state, which the original holds as constants. The original inputs stay, but are None.
class FlatGraph {
 public:
  FlatGraph(const Graph& source, const BuildOptions& options);

  /// Arguments for these values of the dynamic sizes. Tensors are left uninitialised.
  std::vector<Datum> arguments_at(const Dims& point) const;

  /// The dynamic size number `index`, as a symbol.
  IntExpr coordinate(size_t index) const;

  /// As in `batch = 3, length = 1`.
  std::string describe(const Dims& point) const;

  /// What the graph is given for one of its inputs.
  struct Argument {
    enum class Kind : uint8_t { kNone, kPort, kInt, kBool, kState };

    Kind kind = Kind::kNone;
    size_t index = 0;  ///< Among `inputs`, `sizes` or `state`.
  };

  Graph graph;
  std::vector<Argument> arguments;
  std::vector<DynamicSize> sizes;
  std::vector<Port> inputs;
  std::vector<Tensor> state;
  std::map<std::string, std::string> output_names;

 private:
  class Builder;
};

}  // namespace fuseline::aot
