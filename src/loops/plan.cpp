#include "loops/plan.h"

#include <unordered_map>

#include "loops/batch_slices.h"
#include "loops/emitter.h"
#include "loops/fusion.h"
#include "loops/memory_plan.h"
#include "loops/offsets.h"
#include "loops/stretch.h"
#include "loops/work.h"
#include "ops/control.h"
#include "support/interrupt.h"
#include "support/ranges.h"

namespace fuseline::loops {
namespace {

/// In cycles times the bytes of a vector. A call of less, about 35 µs, stays on its caller. Its
/// data would take longer to move between the cores than they save, and a worker that sleeps would
/// hold it up.
constexpr double kLeastSharedWork = 128'000.0 * 64;

struct Schedule {
  std::string name;
  void (*emit)(Emitter&);
};

Schedule schedule_for(const Nest& nest, const Target& target) {
  if (nest.sorting) return {"sort", schedule_sort};
  if (nest.attention) return {"attention", schedule_attention};
  if (nest.convolution) {
    if (nest.convolution->is_depthwise) return {"depthwise", schedule_depthwise};
    if (!target.exact && winograd_pays(nest)) return {"winograd", schedule_winograd};
    return {"convolution", schedule_matmul};
  }
  if (nest.contraction) return {"matmul", schedule_matmul};
  if (nest.row_axes) return {"reduction", schedule_reduction};
  return {"element-wise", schedule_elementwise};
}

Check describe_check(const Node* origin) {
  const Primitive primitive = Primitive::of(*origin);
  return {primitive.kind == Primitive::Kind::kMap ? std::string(kZeroDivisionError)
                                                  : primitive.complaint,
          origin->source.scope, whereabouts(origin->source)};
}

/// A weight that is read as it is, such as a tied embedding, should not be evicted when it is
/// packed.
void pin_loaded_constants(const FusedGraph& fused) {
  for (const Nest& nest : fused.nests) {
    for (const Expr& expr : nest.exprs) {
      if (expr.kind == Expr::Kind::kLoad) fused.buffers[expr.buffer].constant.data();
    }
  }
}

IntExpr size_in(const Node& node, std::string_view attribute) {
  return std::get<IntExpr>(node.find_attribute(attribute)->value);
}

class Planner {
 public:
  Planner(const Graph& primitives, const Target& target)
      : primitives_(primitives), target_(target) {}

  Plan straight() {
    std::vector<int> outer(primitives_.inputs().size() + primitives_.outputs().size());
    for (int index = 0; index < std::ssize(outer); ++index)
      outer[index] = add_memory({Location::Kind::kArgument, index});
    add_steps(primitives_, outer);
    return finish();
  }

  Plan with_control(const std::function<void(Graph&)>& prepare) {
    const Outliner outliner(primitives_);
    for (const auto& values : {primitives_.inputs(), primitives_.outputs()}) {
      for (const Value* value : values)
        by_value_[outliner.memory_of(value)] =
            add_memory({Location::Kind::kArgument, std::ssize(memories_)});
    }
    add_block(primitives_.body(), outliner, prepare);
    return finish();
  }

 private:
  using enum Action::Kind;

  /// Time is counted in actions.
  struct Memory {
    Location location;
    Tensor constant;
    Lifetime lifetime{0, -1, -1};
  };

  int now() const { return static_cast<int>(plan_.actions.size()); }

  int add_memory(const Location& location, const IntExpr& bytes = 0, const Tensor& constant = {}) {
    memories_.push_back({location, constant, {bytes, -1, -1}});
    return static_cast<int>(memories_.size()) - 1;
  }

  int memory_for(const Value* first_version) {
    const auto [place, is_new] = by_value_.try_emplace(first_version);
    if (!is_new) return place->second;
    if (const Datum* constant = first_version->constant())
      return place->second = add_memory({Location::Kind::kConstant}, 0, constant->as<Tensor>());
    return place->second =
               add_memory({Location::Kind::kArena},
                          layout_of(*first_version).numel() * size_of(dtype_of(*first_version)));
  }

  int use(int index) {
    Lifetime& lifetime = memories_[index].lifetime;
    if (lifetime.first < 0) {
      lifetime.first = now();
      in_order_.push_back(index);
    }
    lifetime.last = now();
    return index;
  }

  /// `outer` has the memory of each input, and then of each output.
  void add_steps(const Graph& graph, const std::vector<int>& outer) {
    FusedGraph fused = fuse(graph);
    pin_loaded_constants(fused);
    std::map<int, int> memories;
    const auto memory_of = [&](int index) {
      const Buffer& buffer = fused.buffers[index];
      if (buffer.kind == Buffer::Kind::kInput) return use(outer[buffer.index]);
      if (buffer.kind == Buffer::Kind::kOutput)
        return use(outer[buffer.index + graph.inputs().size()]);
      const auto [place, is_new] = memories.try_emplace(index);
      if (is_new) {
        place->second =
            buffer.kind == Buffer::Kind::kConstant
                ? add_memory({Location::Kind::kConstant}, 0, buffer.constant)
                : add_memory({Location::Kind::kArena}, buffer.elements * size_of(buffer.dtype));
      }
      return use(place->second);
    };

    std::vector<Kernel> kernels;
    const size_t first = plan_.steps.size();
    double cycles = 0;
    for (const Nest& nest : fused.nests) {
      throw_if_interrupted();
      for (const auto& [symbol, value] : nest.assignments) {
        if (!contains(plan_.runtime_symbols, symbol)) plan_.runtime_symbols.push_back(symbol);
        add({.kind = kAssign, .symbol = symbol, .value = value});
      }
      Emitter emitter(nest, fused.buffers, target_);
      const auto [name, emit] = schedule_for(nest, target_);
      emit(emitter);
      emitter.start_next_kernel();
      for (KernelBuilder& built : emitter.earlier) {
        const bool is_last = &built == &emitter.earlier.back();
        parameters_.push_back(mapped(built.buffers, memory_of));
        plan_.actions.push_back({kRun, static_cast<int>(plan_.steps.size())});
        plan_.steps.push_back(
            {.parameters = mapped(hoist_offsets(built.kernel),
                                  [](int64_t bytes) { return Location{.offset = bytes}; }),
             .checks = mapped(built.checks, describe_check),
             .work = {is_last ? name : name + " input", nest.nodes,
                      is_last ? count_operations(nest) : 0,
                      count_bytes(nest, fused.buffers, built.buffers)}});
        kernels.push_back(std::move(built.kernel));
        cycles += static_cast<double>(built.cycles);
      }
    }

    for (size_t index = 0; index < kernels.size(); ++index) {
      Kernel& kernel = kernels[index];
      if (cycles * target_.vector_bytes < kLeastSharedWork && kernel.items.is_constant())
        kernel.grain = std::max<int64_t>(kernel.items.constant_term(), 1);
      plan_.scratch_bytes = std::max(plan_.scratch_bytes, kernel.scratch_bytes);
      const auto [place, is_new] = kernels_.try_emplace(kernel.str(), plan_.kernels.size());
      if (is_new) plan_.kernels.push_back(std::move(kernel));
      plan_.steps[first + index].kernel = place->second;
    }
  }

  int add(Action action, std::optional<int> memory = std::nullopt) {
    if (memory) places_.emplace_back(now(), use(*memory));
    plan_.actions.push_back(std::move(action));
    return now() - 1;
  }

  void add_block(const Block& block, const Outliner& outliner,
                 const std::function<void(Graph&)>& prepare) {
    std::vector<Node*> nodes;
    const auto end_stretch = [&] {
      Stretch stretch = outliner.outline(std::exchange(nodes, {}));
      Graph& graph = plan_.stretches.emplace_back(std::move(stretch.graph));
      prepare(graph);
      add_steps(graph,
                mapped(stretch.memories, [&](const Value* memory) { return memory_for(memory); }));
    };
    std::vector<const Value*> fresh;
    for (Node* node : block.nodes()) {
      if (node->kind == control::kEmpty) {
        fresh.push_back(node->output());
      } else if (!control::is_control(node->kind)) {
        nodes.push_back(node);
      } else {
        end_stretch();
        // It must outlast the trips of a loop, even if it is first written within one.
        for (const Value* memory : std::exchange(fresh, {})) use(memory_for(memory));
        add_control(*node, outliner,
                    [&](size_t index) { add_block(*node->blocks()[index], outliner, prepare); });
      }
    }
    end_stretch();
  }

  void add_control(const Node& node, const Outliner& outliner,
                   const std::function<void(size_t)>& add_inner) {
    const auto on_operand = [&](Action action) {
      const Value* operand = node.inputs()[0];
      action.value = layout_of(*operand).offset * size_of(dtype_of(*operand));
      return add(std::move(action), memory_for(outliner.memory_of(operand)));
    };
    const auto land = [&](int skip) { plan_.actions[skip].number = now(); };

    if (node.kind == control::kRaise) {
      add({kRaise, static_cast<int>(plan_.raises.size())});
      plan_.raises.push_back(node.attribute("message").as<std::string>());
    } else if (node.kind == control::kRead) {
      on_operand(
          {.kind = kLoad, .symbol = plan_.runtime_symbols.emplace_back(size_in(node, "size"))});
    } else if (node.kind == control::kIf) {
      const int test = on_operand({kSkipIfNot});
      add_inner(0);
      const int skip = add({kSkip});
      land(test);
      add_inner(1);
      land(skip);
    } else {
      const IntExpr counter = plan_.runtime_symbols.emplace_back(size_in(node, "counter"));
      add({.kind = kAssign, .symbol = counter});
      const int start =
          add({.kind = kSkipFrom, .symbol = counter, .value = size_in(node, "trips")});
      const int test = node.inputs().empty() ? start : on_operand({kSkipIfNot});
      add_inner(0);
      add({.kind = kAssign, .symbol = counter, .value = counter + 1});
      for (const int index : in_order_) {
        const Lifetime& lifetime = memories_[index].lifetime;
        if (lifetime.first < start && lifetime.last >= start) use(index);
      }
      add({kRepeat, start});
      land(start);
      land(test);
    }
  }

  Plan finish() {
    std::vector<Lifetime> lifetimes;
    for (const int index : in_order_) {
      Memory& memory = memories_[index];
      if (memory.location.kind == Location::Kind::kArena) lifetimes.push_back(memory.lifetime);
      if (memory.location.kind != Location::Kind::kConstant) continue;
      memory.location.position = std::ssize(plan_.constants);
      plan_.constants.push_back(memory.constant);
    }
    const ArenaLayout arena = plan_arena(lifetimes);
    plan_.arena_bytes = arena.bytes;
    auto offset = arena.offsets.begin();
    for (const int index : in_order_) {
      Location& location = memories_[index].location;
      if (location.kind == Location::Kind::kArena) location.position = *offset++;
    }

    const auto locate = [&](Location& place, int memory) {
      const Location& found = memories_[memory].location;
      place = {found.kind, found.position, place.offset};
    };
    for (size_t step = 0; step < parameters_.size(); ++step) {
      for (size_t index = 0; index < parameters_[step].size(); ++index)
        locate(plan_.steps[step].parameters[index], parameters_[step][index]);
    }
    for (const auto& [action, memory] : places_) locate(plan_.actions[action].place, memory);
    return std::move(plan_);
  }

  const Graph& primitives_;
  const Target& target_;
  Plan plan_;
  std::unordered_map<std::string, int> kernels_;
  std::vector<Memory> memories_;
  std::vector<int> in_order_;  ///< Of their first uses.
  std::map<const Value*, int> by_value_;
  std::vector<std::vector<int>> parameters_;  ///< For each step.
  std::vector<std::pair<int, int>> places_;   ///< Actions, and the memory that they read.
};

}  // namespace

Plan make_plan(Graph& primitives, const Target& target,
               const std::function<void(Graph&)>& prepare) {
  if (any_of(primitives.nodes(), [](const Node* node) { return control::is_control(node->kind); }))
    return Planner(primitives, target).with_control(prepare);
  prepare(primitives);
  if (slice_batches(primitives)) return Planner(primitives, target).with_control([](Graph&) {});
  return Planner(primitives, target).straight();
}

}  // namespace fuseline::loops
