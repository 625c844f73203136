// The printed form of nests, for `fuseline opt --stage nests`.

#include <fmt/core.h>

#include <map>

#include "fuseline/support/ranges.h"
#include "fusion/fusion.h"

namespace fuseline::backend {
namespace {

class NestPrinter {
 public:
  explicit NestPrinter(const Nest& nest) : nest_(nest) {}

  std::string print() {
    for (const auto& [symbol, value] : nest_.assignments)
      add_line(fmt::format("{} = {}", symbol.str(), value.str()));
    add_line("for " + (nest_.axes.empty() ? "one element" : ranges(nest_.axes)));
    if (nest_.row_axes) add_line("rows (" + ranges(*nest_.row_axes) + ")");
    if (nest_.convolution) add_convolution(*nest_.convolution);
    if (nest_.sorting) add_sorting(*nest_.sorting);
    if (nest_.fourier)
      add_line(fmt::format("fourier transform of length {}", nest_.fourier->length));
    for (const Store& store : nest_.stores) {
      const std::string value = name(store.value);
      const std::string offset = store.offset.empty() ? "" : " + " + name(store.offset[0]);
      add_line(fmt::format("store {}{} = {}", place(store.buffer, store.address), offset, value));
    }
    return text_;
  }

 private:
  void add_line(const std::string& line) { text_ += "  " + line + "\n"; }

  /// Many variables have the same name, so each is replaced by one with a number of its own.
  IntExpr renamed(const IntExpr& index) {
    std::vector<std::pair<IntExpr, IntExpr>> replacements;
    for (const IntExpr& variable : index.variables()) {
      if (!variables_.contains(variable)) {
        const IntExpr extent = renamed(variable.extent());
        variables_.emplace(variable,
                           IntExpr::variable(fmt::format("i{}", variables_.size()), extent));
      }
      replacements.emplace_back(variable, variables_.at(variable));
    }
    return substitute(index, replacements);
  }

  std::string text(const IntExpr& index) { return renamed(index).str(); }

  std::string ranges(const Shape& axes) {
    return join(axes, [&](const IntExpr& axis) {
      const std::string variable = text(axis);
      return variable + " < " + text(axis.extent());
    });
  }

  std::string place(int buffer, const IntExpr& address) {
    return fmt::format("{}[{}]", buffer_name(buffer), text(address));
  }

  /// Prints an expression after its operands, unless that has been done.
  std::string name(int index) {
    if (!numbers_.contains(index)) {
      const Expr& expr = nest_.exprs[index];
      const std::string value = definition(expr);
      numbers_.emplace(index, numbers_.size());
      add_line(fmt::format("e{} : {} = {}", numbers_.at(index), name_of(expr.dtype), value));
    }
    return fmt::format("e{}", numbers_.at(index));
  }

  std::string definition(const Expr& expr) {
    using enum Expr::Kind;
    const std::string operands = join(expr.operands, [&](int operand) { return name(operand); });
    const std::string_view op = info(expr.op).name;
    switch (expr.kind) {
      case kLiteral: return expr.literal.str();
      case kIndex: return "index " + text(expr.index);
      case kLoad:
        return "load " + place(expr.buffer, expr.index) + (operands.empty() ? "" : " + ") +
               operands;
      case kApply: return fmt::format("{} {}", op, operands);
      case kReduce: return fmt::format("reduce {} {} over {}", op, operands, ranges(expr.axes));
      case kSegment: return fmt::format("sum segment {} of {}", operands, ranges(expr.axes));
      case kScan: return fmt::format("scan {} {} along {}", op, operands, ranges(expr.axes));
      case kRotate:
        return fmt::format("rotate {} by {} along {}", operands, text(expr.index),
                           ranges(expr.axes));
      case kChoice:
        return fmt::format("choose {} where {} reaches {}", operands, text(expr.index),
                           join(expr.cuts, [&](const IntExpr& cut) { return text(cut); }));
      case kChecked: return fmt::format("check {} within {}", operands, text(expr.index));
      case kScore: return gemm_text(nest_.attention.value().gemm.value(), "");
      case kGemm: break;
    }
    return gemm_text(nest_.gemm.value(),
                     nest_.attention ? "softmax " + name(nest_.attention->scores) : "");
  }

  /// The left matrix lies in memory, unless `computed` says what it is.
  std::string gemm_text(const Gemm& gemm, const std::string& computed) {
    const std::string k = ranges({gemm.k});
    const std::string left =
        computed.empty() ? place(gemm.left.buffer, gemm.left.address) : computed;
    const std::string right = gemm.weights ? "weights " + gemm.weights->str()
                                           : place(gemm.right.buffer, gemm.right.address);
    return fmt::format("gemm over {} of {} and {}", k, left, right);
  }

  void add_convolution(const Convolution& convolution) {
    add_line(fmt::format("{}convolution of images and channels {}",
                         convolution.is_depthwise ? "depthwise " : "",
                         ranges({convolution.image, convolution.channel})));
    for (const Convolution::SpatialAxis& axis : convolution.spatial) {
      add_line(fmt::format("  along {}: {} outputs, {} taps, stride {}, dilation {}, padding {}",
                           ranges({axis.position}), axis.outputs.str(), axis.taps, axis.stride,
                           axis.dilation, axis.padding));
    }
  }

  void add_sorting(const Sorting& sorting) {
    const auto row = [&](const Sorting::Row& at) {
      return fmt::format("{} in steps of {}", place(at.buffer, at.address), at.stride.str());
    };
    add_line(fmt::format("sort {} keys from {}", sorting.length.str(), row(sorting.keys)));
    add_line(fmt::format("store {} positions to {}", sorting.count.str(), row(sorting.positions)));
  }

  const Nest& nest_;
  std::string text_;
  std::map<IntExpr, IntExpr, IntExpr::Order> variables_;
  std::map<int, size_t> numbers_;
};

}  // namespace

std::string Nest::str() const { return NestPrinter(*this).print(); }

std::string FusedProgram::str() const {
  const auto nest_name = [](int index) { return fmt::format("nest{}", index); };
  std::string text = buffers_text() + "\nprogram:\n" + actions_text(nest_name, buffer_name);
  for (int index = 0; index < std::ssize(nests); ++index)
    text += fmt::format("\n{}:\n{}", nest_name(index), nests[index].str());
  return text;
}

}  // namespace fuseline::backend
