#pragma once

// Fusion walks the graph from its outputs back. For each operand, a consumer records a use: "this
// nest needs your element at this address". When a value's turn comes, all its uses are known. It
// is then either inlined, which computes it at each use, or stored once and loaded at each use.
// `fusion.cpp` makes that choice, and the `*expansion.cpp` files turn a primitive at an address
// into expressions, and into further uses of its own operands.

#include <deque>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "fusion/fusion.h"

namespace fuseline::backend {

class Fuser {
 public:
  /// Temporaries and constants are added to `buffers`, which holds those of the segment already.
  Fuser(const Segment& segment, std::vector<Buffer>& buffers);

  /// The nests, in the order in which they run.
  std::vector<Nest> run();

 private:
  /// Each piece of a nest is a loop of its own in the generated code.
  static constexpr int64_t kMaxPieces = 32;

  /// A nest's need for one element of a value.
  struct ElementUse {
    int nest;
    int expr;  ///< The expression for the element. It is a placeholder until the value's turn.
    IntExpr address;
    double runs;  ///< How often the consumer is evaluated.
    int depth;    ///< How many expressions lie between a store and this one.
  };

  /// An interval of an axis that one part of a cat covers. Its own variable has the tighter range
  /// that lets addresses simplify, and stands for `axis - start` in the end.
  struct Interval {
    IntExpr variable;
    IntExpr axis;
    IntExpr start;
  };

  /// A nest that is still being built.
  struct Draft {
    Nest nest;
    Layout layout;      ///< The layout of the value that the nest was started for.
    Shape coordinates;  ///< The coordinates of that value's element, in terms of the nest's axes.
    Shape spare_axes;   ///< The loop variables that only reductions bind.
    std::vector<Interval> intervals;

    /// Once the nest has a GEMM: each of its earlier axes, as an expression of the GEMM's axes.
    std::vector<std::pair<IntExpr, IntExpr>> gemm_axes;
    Shape new_axes;  ///< The GEMM's own axes, which replace the earlier ones.

    /// The layout of attention's scores. Its offset is the address of the score at hand.
    Layout scores;

    int operations = 0;
    int64_t pieces = 1;

    IntExpr address() const { return layout.address(coordinates); }
  };

  /// What is known of a value that is not a view.
  struct Facts {
    std::vector<ElementUse> uses;
    int buffer = -1;
    int first_reader = -1;  ///< The earliest nest that needs it in memory.
    int overwriter = -1;    ///< The nest that writes the next version of its memory.
    int cost = 1;           ///< The cost of computing an element from the graph's inputs.
    bool follows_reduction = false;
    bool follows_gemm = false;
    bool follows_row_gather = false;
    bool is_overwritten = false;
    bool is_output = false;  ///< Whether it is an output of the segment.
  };

  // Whether to store or to inline, in `fusion.cpp`. `survey` gathers a node's facts on the way
  // forward, and `decide` meets its uses on the way back.
  Facts& facts(const Value* value);
  void survey(const Node& node);
  void decide(const Node& node);
  void store(const Node& node, const Primitive& primitive);
  std::optional<ElementUse> find_host(const Node& node, const Primitive& primitive);
  bool is_worth_inlining(const Node& node, const Primitive& primitive);
  bool repeats_reductions(const Node& node, const ElementUse& use);
  bool crosses_gathered_rows(const Node& node, const ElementUse& use);
  bool uses_agree(const Node& node, const Primitive& primitive);
  double count_runs(const Node& node, const ElementUse& use);
  int buffer_of(const Value* value);
  int start_nest(const Layout& layout);
  ElementUse placeholder(int nest, DType dtype);
  void load(const ElementUse& use, int buffer);
  Nest finish(Draft& draft);

  // Inlining, in `expansion.cpp`. An operand is needed either as an element, which records a use of
  // it, or as memory, which makes it a stored value.
  bool can_expand(const Node& node, const Primitive& primitive, const ElementUse& use);
  void expand(const Node& node, const Primitive& primitive, ElementUse use);
  int require_element(const ElementUse& consumer, const Value* operand, const IntExpr& address);
  int require_memory(int nest, const Value* operand);
  int add(const ElementUse& use, Expr expr);

  static IntExpr operand_address(const Node& node, const Value* operand, const ElementUse& use);
  int indexed_offset(const Node& node, const Primitive& primitive, const ElementUse& use,
                     const Layout& layout, size_t first);

  // Primitives whose order matters, in `effect_expansion.cpp`.
  void place_write(const Node& node, const Primitive& primitive);
  void place_sort(const Node& node, const Primitive& primitive);
  void place_fourier(const Node& node, const Primitive& primitive);
  bool would_read_too_late(const Node& node, const Primitive& primitive, const ElementUse& use);
  bool is_met_in_order(const Node& node, const ElementUse& use) const;
  bool can_scan(const Node& node, int64_t dim, const ElementUse& use) const;
  Expr expand_scan(const Node& node, const Primitive& primitive, const ElementUse& use);

  Expr expand_gather(const Node& node, const Primitive& primitive, const ElementUse& use);

  // Cats, at whose seams loops are split, and padding.
  Shape coordinates_of(const Layout& layout, const ElementUse& use) const;
  std::optional<Interval> interval_of(const ElementUse& use, const IntExpr& coordinate) const;
  static IntExpr interval_variable(Draft& draft, const IntExpr& axis, const IntExpr& start,
                                   const IntExpr& length);
  bool can_split(const Node& node, int64_t dim, const ElementUse& use) const;
  Expr expand_cat(const Node& node, int64_t dim, const ElementUse& use);
  Expr choose_part(std::span<Value* const> parts, int64_t dim, const Shape& coordinates,
                   const ElementUse& use);
  void place_wide_cat(const Node& node, int64_t dim);
  bool can_clamp(const Node& node, int64_t dim, const ElementUse& use) const;
  Expr expand_padding(const Node& node, int64_t dim, const ElementUse& use);

  // What gives a nest rows, in `reduction_expansion.cpp`.

  /// A reduction over one operand, or over the product of two.
  struct Reduction {
    ScalarOp op;
    DType dtype;
    Layout result;
    std::vector<const Value*> operands;
    std::vector<Layout> kept;  ///< Each operand along the result's dimensions.
    Shape extents;             ///< Outermost first, without those of size 1.
    std::vector<Shape> strides;
  };
  static std::optional<Reduction> as_reduction(const Node& node, const Primitive& primitive);
  static bool can_unroll(const Reduction& reduction);
  std::optional<Shape> rows_at(int index, const IntExpr& address) const;
  bool can_be_per_row(const ElementUse& use, const IntExpr& elements) const;
  bool can_reduce_in_place(const Reduction& reduction, const ElementUse& use) const;
  int reduced_element(const Reduction& reduction, const ElementUse& use, const Shape& position);
  Shape bind_axes(const ElementUse& use, const Shape& extents);
  Expr expand_reduction(const Reduction& reduction, ElementUse use);
  Expr reduce_in_two_stages(const Reduction& reduction, const ElementUse& use);
  Expr expand_segment_sum(const Node& node, ElementUse use);

  std::optional<IntExpr> rotated_axis(const Node& node, const ElementUse& use) const;
  Expr expand_rotation(const Node& node, const ElementUse& use);

  // GEMMs, attention and convolutions, in `gemm_expansion.cpp`.
  bool is_weight(const Value* value);
  std::optional<Weights> weights_of(const Value* operand, const Shape& position, const Shape& axes);
  Gemm::Matrix matrix_of(int nest, const Value* operand, const Shape& position, bool is_left);
  Gemm gemm_of(const Node& node, int nest, const Shape& axes);
  std::optional<Layout> gemm_layout(const Node& node, const ElementUse& use) const;
  bool is_score(const Node& node, const ElementUse& use) const;
  void adopt_axes(const Node& node, const ElementUse& use, const Shape& axes,
                  const IntExpr& address);
  Expr expand_gemm(const Node& node, const ElementUse& use);
  Expr expand_convolution(const Node& node, const Primitive& primitive, const ElementUse& use);

  /// Equal uses are recorded once. They are found by their nest, their value and their address.
  struct UseOrder {
    using Key = std::tuple<int, uint32_t, IntExpr>;
    bool operator()(const Key& a, const Key& b) const;
  };

  const Graph& graph_;
  std::vector<Facts> facts_;
  std::vector<Buffer>& buffers_;
  std::deque<Draft> drafts_;  ///< The last to run comes first.
  std::map<UseOrder::Key, size_t, UseOrder> use_places_;
};

Layout leading_dims(const Layout& layout, int64_t count);
double estimated_points(const Shape& axes);

}  // namespace fuseline::backend
