#pragma once

// The operator table, as its users see it. `table.h` is for those who add to it.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"
#include "ops/argument.h"
#include "ops/schema.h"

namespace fuseline {

/// What passes may ask about an operator, beyond its schema's alias marks.
enum Traits : uint16_t {
  kNoTraits = 0,
  kElementwise = 1,  ///< Each element of the result depends on the operands' elements at its place.
  kHasEffect = 2,    ///< Matters even if its results are unused.
  kMayAlias = 4,     ///< Its results may be, hold or be held by its arguments, without any mark.
  kReadsType = 8,    ///< Its result's declared type is one of its parameters.
  kConcatenates = 16,  ///< It is `aten::cat` or an alias of it.
  kRandom = 32,        ///< Draws random numbers, so it is never merged, folded or duplicated.
  kResizes = 64,       ///< Changes the sizes or strides of the argument that it writes.
  kReadsData = 128,    ///< Elements of a tensor may become a number, or the size of a result.
  kMovesItems = 256,   ///< It looks at no item of a container, and at nothing that it puts there.
  kSeesStorage = 512,  ///< Its result or last argument is an offset into a tensor's storage.

  /// Its body is right for an outermost size that `may_be_zero`, as element-wise ones are.
  kTakesEmpty = 1024,

  /// Its body is right for complex and wide unsigned dtypes too, or refuses them by itself. Views
  /// have this trait of their own accord.
  kTakesAllDTypes = 2048,
};

constexpr Traits operator|(Traits a, Traits b) { return static_cast<Traits>(int{a} | int{b}); }

/// One use of an operator, with defaults filled in.
struct Invocation {
  Tracer& tracer;
  const Node& node;
  std::vector<Arg> arguments;

  /// The dtype that an element-wise operator's operands promote to, before it is widened.
  DType promoted = DType::kFloat32;
};

struct Operator {
  Schema schema;
  Traits traits;

  /// Several results come as a tuple.
  std::function<Arg(Invocation&)> body;

  /// The file of `ops/families/` that declares it, as in `elementwise/math`.
  std::string_view family;

  /// Some operators have effects that their schemas and traits leave out, as a batch norm writes
  /// only if it trains. This is the operator with those, and the parameter, if any, that turns them
  /// off by being false or 0.
  std::shared_ptr<const Operator> with_effects;
  std::optional<size_t> effects_if;

  bool has(Traits trait) const { return (traits & trait) != 0; }
};

/// Every operator, sorted by name.
std::vector<const Operator*> all_operators();

/// The operators of this name.
const std::vector<const Operator*>& overloads_of(std::string_view name);

/// The overload that the types of `node`'s inputs select, or null if the table has none.
/// Its schema and traits show all the effects that the node may have.
const Operator* find_operator(const Node& node);

/// The schema of this overload, or null if the table lacks it.
const Schema* find_schema(std::string_view name, std::string_view overload);

/// Whether the table has any overload for `node`.
bool is_known(const Node& node);

/// Throws `Unsupported`, naming all at once, if `graph` uses operators that the table lacks.
void require_known_operators(const Graph& graph);

/// Runs a constant or an operator on `inputs` and returns one value per output. An error names
/// the operator, its arguments and its source.
std::vector<Arg> invoke(Tracer& tracer, const Node& node, std::vector<Arg> inputs);

/// A node with this attribute counts as an operator that the table lacks, whatever its kind.
inline constexpr std::string_view kForeign = "foreign";

/// Lets an operator compile although its body calls `Tracer::read_size`. A node with the attribute
/// `answers=k` has the results of the first `k` calls as further inputs. It has a further output:
/// None if those were enough, and else the tensor to be read next, and then the others are None.
inline constexpr std::string_view kAnswers = "answers";

}  // namespace fuseline
