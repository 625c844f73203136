// The report's graph. Each node is a row, and the rows of a kernel are framed. Edges run in lanes
// beside them, as in a drawing of a repository's history, so the width does not grow with a model's
// depth.

#include <fmt/core.h>

#include <unordered_map>

#include "fuseline/support/ranges.h"
#include "inspect/report_parts.h"
#include "inspect/report_style.h"
#include "ir/printer.h"
#include "support/units.h"

namespace fuseline::report {
namespace {

constexpr double kLaneWidth = 14;
constexpr double kWidestGutter = 200;

bool is_drawn(const Value* value) { return value->node()->kind != kConstant; }

std::string name_of(const Value* value) {
  if (value->constant() && !value->type.holds_tensor()) return literal_text(*value->constant());
  return "%" + (value->name.empty() ? std::to_string(value->id()) : value->name);
}

/// The type's text, without the strides and the device.
std::string type_of(const Value* value) {
  if (!value->type.is(Type::Kind::kTensor)) return value->type.str();
  const TensorType& details = value->type.details();
  return Type::tensor({.dtype_name = details.dtype_name, .sizes = details.sizes}).str();
}

/// For each node, the kernel in whose frame it is drawn: the first that computes some of it, or for
/// one such as a view, the first that needs it. No node comes before its operands.
std::vector<int> frames_of(const std::vector<Node*>& nodes, const Profile& profile) {
  const int last = static_cast<int>(profile.kernels.size()) - 1;
  std::unordered_map<const Node*, int> computed_in;
  for (int kernel = last; kernel >= 0; --kernel) {
    for (const SourceOperator& op : profile.kernels[kernel].operators) {
      if (op.place >= 0) computed_in[nodes.at(op.place)] = kernel;
    }
  }

  std::unordered_map<const Node*, int> frames;
  for (const Node* node : nodes) {
    int frame = computed_in.contains(node) ? computed_in[node] : 0;
    for (const Value* input : node->inputs()) frame = std::max(frame, frames[input->node()]);
    frames[node] = frame;
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (computed_in.contains(*node)) continue;
    int needed = INT_MAX;
    for (const Value* output : (*node)->outputs()) {
      for (const Use& use : output->uses()) {
        if (use.user != use.user->owner()->tail()) needed = std::min(needed, frames[use.user]);
      }
    }
    if (needed != INT_MAX) frames[*node] = std::max(frames[*node], needed);
  }
  return mapped(nodes, [&](const Node* node) { return frames[node]; });
}

class GraphView {
 public:
  GraphView(const Graph& graph, const Profile& profile)
      : palette_(profile), nodes_(graph.body().all_nodes()) {
    std::vector<std::vector<int>> members(std::max<size_t>(profile.kernels.size(), 1));
    const std::vector<int> frames = frames_of(nodes_, profile);
    for (int place = 0; place < std::ssize(nodes_); ++place) {
      if (nodes_[place]->kind != kConstant) members[frames[place]].push_back(place);
    }

    for (Value* input : graph.inputs()) {
      add_dot({}, {input}, "plain");
      add_row("", name_of(input), "input", "", type_of(input), {});
    }
    for (size_t index = 0; index < profile.kernels.size(); ++index)
      add_frame(index, profile.kernels[index], members[index]);
    if (profile.kernels.empty()) {
      for (const int place : members[0]) add_node(*nodes_[place], "free", "plain");
    }
    add_gap();
    add_dot(graph.outputs(), {}, "plain");
    add_row("", "", "return", join(graph.outputs(), name_of), "", {});
  }

  std::string html() {
    const int lanes = assign_lanes();
    const double step = std::min(kLaneWidth, kWidestGutter / lanes);
    const auto x_of = [&](const Dot& dot) { return kLaneWidth + dot.lane * step; };

    std::string edges;
    std::string circles;
    for (const Dot& dot : dots_) {
      for (const size_t source : dot.sources) {
        const Dot& from = dots_[source];
        edges += fmt::format("M{:.1f} {}V{}", x_of(from), from.y, dot.y - kRowHeight / 2);
        edges += fmt::format("Q{:.1f} {} {:.1f} {}", x_of(from), dot.y, x_of(dot), dot.y);
      }
      circles +=
          fmt::format(R"(<circle class={} cx={:.1f} cy={} r="4"/>)", dot.colour, x_of(dot), dot.y);
    }
    return fmt::format(
        R"(<div class=graph><svg width={:.0f} height={}><path d="{}"/>{}</svg><div>{}</div></div>)",
        2 * kLaneWidth + (lanes - 1) * step, y_, edges, circles, rows_);
  }

 private:
  struct Dot {
    int y;
    std::string colour;
    std::vector<size_t> sources;
    size_t last_user;
    int lane = 0;
  };

  void add_gap() {
    rows_ += "<hr>";
    y_ += kGapHeight;
  }

  /// Adds the dot of the row that comes next.
  void add_dot(const std::vector<Value*>& inputs, const std::vector<Value*>& outputs,
               const std::string& colour) {
    Dot dot{y_ + kRowHeight / 2, colour, {}, dots_.size()};
    for (const Value* input : inputs) {
      // A block's inputs have no rows.
      if (!is_drawn(input) || !dot_of_.contains(input) || contains(dot.sources, dot_of_.at(input)))
        continue;
      dots_[dot.sources.emplace_back(dot_of_.at(input))].last_user = dots_.size();
    }
    for (const Value* output : outputs) dot_of_[output] = dots_.size();
    dots_.push_back(std::move(dot));
  }

  void add_row(std::string_view style, const std::string& results, const std::string& kind,
               const std::string& operands, const std::string& type, const SourceOperator& origin) {
    rows_ += fmt::format(
        R"(<p class="{0}"><span title="{1}">{1}</span><span title="{3}"><b>{2}</b> {3}</span>)"
        R"(<span title="{4}">{4}</span><span title="{5} {6}">{7}</span></p>)"
        "\n",
        style, escaped(results), escaped(kind), escaped(operands), escaped(type),
        escaped(origin.scope), escaped(origin.source), escaped(origin.location()));
    y_ += kRowHeight;
  }

  /// Without a colour, the row gets no dot.
  void add_node(const Node& node, std::string_view style, const std::string& colour) {
    if (!colour.empty()) add_dot(node.inputs(), node.outputs(), colour);
    add_row(style, join(node.outputs(), name_of), node.kind, join(node.inputs(), name_of),
            join(node.outputs(), type_of), SourceOperator::of(node));
  }

  void add_frame(size_t index, const KernelProfile& kernel, const std::vector<int>& members) {
    add_gap();
    const std::string& colour = palette_(kernel.schedule);
    std::string figures = duration_text(kernel.seconds);
    if (kernel.operations > 0) figures += fmt::format(" · {:.1f} GFLOP/s", kernel.gflops());
    if (kernel.bytes > 0) figures += fmt::format(" · {:.1f} GB/s", kernel.gigabytes_per_second());
    rows_ += fmt::format("<section id=k{0} class={1}><h3><b>{0}</b>{2}<span>{3}</span></h3>\n",
                         index, colour, escaped(kernel.schedule), figures);
    y_ += kRowHeight;

    const auto computed =
        mapped(kernel.operators, [](const SourceOperator& op) { return op.place; });
    for (const int place : computed) {
      if (place >= 0 && !contains(members, place)) add_node(*nodes_[place], "again", "");
    }
    for (const int place : members) {
      const bool is_computed = contains(computed, place);
      add_node(*nodes_[place], is_computed ? "" : "free", is_computed ? colour : "plain");
    }
    rows_ += "</section>";
  }

  /// A dot keeps its lane down to its last user. Returns the number of lanes.
  int assign_lanes() {
    std::vector<size_t> taken_until;
    for (size_t index = 0; index < dots_.size(); ++index) {
      auto lane = std::ranges::find_if(taken_until, [&](size_t end) { return end <= index; });
      if (lane == taken_until.end()) lane = taken_until.insert(lane, 0);
      *lane = dots_[index].last_user;
      dots_[index].lane = static_cast<int>(lane - taken_until.begin());
    }
    return static_cast<int>(taken_until.size());
  }

  Palette palette_;
  std::vector<Node*> nodes_;
  std::vector<Dot> dots_;
  std::unordered_map<const Value*, size_t> dot_of_;
  std::string rows_;
  int y_ = 0;
};

}  // namespace

std::string graph_section(const Graph& graph, const Profile& profile) {
  return "<h2 id=graph>Graph</h2>\n<p>The optimised graph, with a frame for each kernel. A grey "
         "operator has no work of its own: it is a view, or was folded into another. One that "
         "several kernels share has its dot in the first.</p>\n" +
         GraphView(graph, profile).html() + "\n";
}

}  // namespace fuseline::report
