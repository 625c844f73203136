// Calls from Python. A whole small call takes about a microsecond, so all of one that has been seen
// before happens here. For any other, the subclass `fuseline.Program` has a method `_missed`.

#include <cxxabi.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call_key.h"
#include "capture/assumptions.h"
#include "formats/graph_builder.h"
#include "fuseline/support/ranges.h"
#include "openmp.h"
#include "program.h"
#include "snapshot.h"
#include "watch.h"

namespace fuseline::python {
namespace {

/// A recorded call, with the conditions under which it stands for others. It reads the fields of a
/// `fuseline._capture.captures.Capture`, which owns the objects that it points to.
class Capture {
 public:
  Capture(nb::object described, Key of_call)
      : description(std::move(described)),
        key(std::move(of_call)),
        program(nb::cast<std::shared_ptr<Program>>(description.attr("compiled"))),
        state(&nb::cast<Snapshot&>(description.attr("state"))),
        rebuild(nb::object(description.attr("rebuild"))),
        rerun(nb::object(description.attr("rerun"))),
        is_symbolic(nb::cast<bool>(description.attr("is_symbolic"))),
        held_(nb::object(description.attr("held"))) {
    const auto positions = nb::cast<std::vector<int>>(description.attr("integer_positions"));
    size_t integers = 0;
    for (size_t index = 0; index < key.words.size() && is_symbolic; ++index) {
      Key::Role& role = key.words[index].role;
      const int position = role == Key::Role::kInteger ? positions.at(integers++) : -1;
      if (position >= 0) dynamic_integers_.emplace_back(index, position);
      if (position >= 0 || role == Key::Role::kLayout) role = Key::Role::kDynamic;
    }
    Exchange exchange;
    for (const Datum& held : exchange.import_held(held_)) layouts_.push_back(Type::of(held));
  }

  /// Whether the tensors among the arguments are all the inputs of `program`.
  bool takes_only_tensors() const { return dynamic_integers_.empty() && layouts_.empty(); }

  /// The inputs of `program`; nothing if a tensor that the code holds has changed its layout.
  std::optional<std::vector<Datum>> inputs(const Flattener& call, Exchange& exchange) const {
    std::vector<Datum> all = call.tensors;
    for (const auto& [word, position] : dynamic_integers_)
      all.emplace(all.begin() + position, call.key.words[word].value);
    auto layout = layouts_.begin();
    for (Datum& held : exchange.import_held(held_)) {
      if (!has_layout(held, *layout++)) return std::nullopt;
      all.push_back(std::move(held));
    }
    return all;
  }

  nb::object description;
  Key key;
  std::shared_ptr<Program> program;
  Snapshot* state;
  nb::handle rebuild;  ///< Makes the result from the outputs and the arguments, or is None.
  nb::handle rerun;    ///< Gives a tuple of the result if the code handles an error, or is None.
  bool is_symbolic;
  int64_t used_at = 0;

 private:
  static bool has_layout(const Datum& held, const Type& type) {
    if (!held.is<Tensor>()) return type.details().dtype() == std::nullopt;
    const auto& tensor = held.as<Tensor>();
    const TensorType& details = type.details();
    const auto is_same = [](const Dims& now, const std::optional<PartialShape>& before) {
      return std::ranges::equal(now, before.value_or(PartialShape()), {}, {},
                                [](const auto& size) { return size->constant_term(); });
    };
    return info(tensor.dtype()).ir_name == details.dtype_name &&
           is_same(tensor.sizes(), details.sizes) && is_same(tensor.strides(), details.strides);
  }

  nb::handle held_;
  std::vector<Type> layouts_;

  /// For each such int, its word in the key, and its place as an input.
  std::vector<std::pair<size_t, int>> dynamic_integers_;
};

/// The GIL guards it. Python code can run at many points and let another thread change the
/// captures, so a call owns the one that it is looking at.
class Dispatcher {
 public:
  static constexpr size_t kMostCaptures = 128;

  nb::object call(nb::handle self, const nb::tuple& args, nb::handle kwargs) {
    const OnPyTorchThreads threads(shares_threads);
    if (kwargs && PyDict_Size(kwargs.ptr()) == 0) kwargs = nb::handle();
    if (!is_watching()) {
      if (only_ && !kwargs && args.size() == arity_ && (!modes_ || *modes_ == present_modes()))
        return run_graph(args, false);
      if (nb::object result = only_ ? nb::object() : replay(args, kwargs)) return result;
    }
    return self.attr("_missed")(args, kwargs ? nb::borrow(kwargs) : nb::dict());
  }

  // For a graph.

  /// Calls with `arity` arguments by position go straight to `program`.
  void serve_graph(std::shared_ptr<Program> program, size_t arity, bool follows_modes) {
    last = only_ = std::move(program);
    arity_ = arity;
    modes_ = follows_modes ? std::optional(present_modes()) : std::nullopt;
  }

  nb::object run_graph(const nb::tuple& args, bool gives_tuple) {
    const std::shared_ptr<Program> program = only_;
    Exchange exchange;
    exchange.takes_foreign = takes_foreign;
    exchange.reads_storage = program->observes_storage();
    const std::vector<Datum> outputs = run(*program, exchange.import_all(args), exchange);
    return exchange.guard_derivatives(
        gives_tuple ? nb::object(exchange.export_all(outputs)) : exchange.export_outputs(outputs),
        args);
  }

  // For Python code.

  /// Takes in a capture of a call with these arguments.
  void add_capture(nb::object description, const nb::tuple& args, const nb::dict& kwargs) {
    Exchange exchange;
    auto capture =
        std::make_shared<Capture>(std::move(description), flatten(args, kwargs, exchange).key);
    observes_storage_ |= capture->program->observes_storage();
    capture->used_at = ++clock_;
    captures_.push_back(std::move(capture));
    if (captures_.size() <= kMostCaptures) return;
    const auto oldest = std::ranges::min_element(captures_, {}, &Capture::used_at);
    // It must go only after the list is whole again.
    const std::shared_ptr<Capture> evicted = std::move(*oldest);
    captures_.erase(oldest);
  }

  void drop_capture(nb::handle description) {
    const Captures before = captures_;
    std::erase_if(captures_, [&](const auto& each) { return each->description.is(description); });
  }

  std::vector<nb::object> captures() const {
    return mapped(captures_, [](const auto& capture) { return capture->description; });
  }

  /// The result of the call; null if no capture stands for it.
  nb::object replay(const nb::tuple& args, nb::handle kwargs) {
    Exchange exchange;
    const Flattener call = flatten(args, kwargs, exchange);
    // A plan's signature holds all that its graph assumes, so the graph is asked only without one.
    Captures unprepared;
    if (nb::object result = replay_plans(call, exchange, args, kwargs, unprepared)) return result;
    for (const std::shared_ptr<Capture>& capture : unprepared) {
      const Attempt attempt = try_capture(*capture, call, exchange, true);
      if (attempt.is_final()) return result_of(*capture, attempt, call, exchange, args, kwargs);
    }
    return {};
  }

  /// Like `replay`, for a caller that can run the code itself. It compiles nothing, and leaves
  /// arrays and derivatives alone. It appends to `waiting` the description and the inputs of each
  /// capture that lacks only a plan.
  nb::object replay_if_prepared(const nb::tuple& args, const nb::dict& kwargs, nb::list waiting) {
    const OnPyTorchThreads threads(shares_threads);
    Exchange exchange;
    const Flattener call = flatten(args, kwargs, exchange);
    if (exchange.has_arrays || exchange.may_drop_derivatives()) return {};
    Captures unprepared;
    if (nb::object result = replay_plans(call, exchange, args, kwargs, unprepared)) return result;
    for (const std::shared_ptr<Capture>& capture : unprepared) {
      const std::optional<std::vector<Datum>> inputs = capture->inputs(call, exchange);
      if (inputs && is_admitted(*capture, *inputs))
        waiting.append(nb::make_tuple(capture->description, exchange.export_all(*inputs)));
    }
    return {};
  }

  /// The program and the inputs of a capture whose graph admits the call, or None. Nothing runs.
  nb::object find_capture(const nb::tuple& args, const nb::dict& kwargs) {
    Exchange exchange;
    const Flattener call = flatten(args, kwargs, exchange);
    for (const std::shared_ptr<Capture>& capture : Captures(captures_)) {
      if (!capture->key.covers(call.key) || !capture->state->holds()) continue;
      const std::optional<std::vector<Datum>> inputs = capture->inputs(call, exchange);
      if (inputs && is_admitted(*capture, *inputs))
        return nb::make_tuple(capture->description, exchange.export_all(*inputs));
    }
    return nb::none();
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(parts_of.ptr());
    for (const std::shared_ptr<Capture>& capture : captures_) {
      Py_VISIT(capture->description.ptr());
      for (const nb::object& object : capture->key.objects) Py_VISIT(object.ptr());
    }
    return 0;
  }

  void clear() { const Captures dropped = std::exchange(captures_, {}); }

  std::shared_ptr<Program> last;  ///< The program that ran last.
  nb::object parts_of;            ///< See `Flattener`.
  bool tells_twins = true;        ///< See `Flattener`.
  bool takes_foreign = false;     ///< Its programs have a fallback.
  bool shares_threads = false;    ///< Whether its programs run on PyTorch's threads.

 private:
  using Captures = std::vector<std::shared_ptr<Capture>>;

  struct Attempt {
    std::optional<std::vector<Datum>> outputs;
    bool lacks_plan = false;
    std::exception_ptr failure;  ///< An error on the call's data, which its code may handle.

    bool is_final() const { return outputs || failure; }
  };

  Flattener flatten(const nb::tuple& args, nb::handle kwargs, Exchange& exchange) const {
    exchange.takes_foreign = takes_foreign;
    exchange.reads_storage = observes_storage_;
    Flattener call(parts_of, exchange, tells_twins);
    call.add_call(args, kwargs);
    return call;
  }

  /// The result from a plan that exists, or null. The captures that lack one go to `unprepared`.
  nb::object replay_plans(const Flattener& call, Exchange& exchange, nb::handle args,
                          nb::handle kwargs, Captures& unprepared) {
    for (size_t index = 0; index < captures_.size(); ++index) {  // NOLINT(modernize-loop-convert)
      if (captures_[index]->key.hash != call.key.hash) continue;
      const std::shared_ptr<Capture> capture = captures_[index];
      if (!capture->key.covers(call.key) || !capture->state->holds()) continue;
      const Attempt attempt = try_capture(*capture, call, exchange, false);
      if (attempt.is_final()) return result_of(*capture, attempt, call, exchange, args, kwargs);
      if (attempt.lacks_plan) unprepared.push_back(capture);
    }
    return {};
  }

  static bool is_admitted(const Capture& capture, const std::vector<Datum>& inputs) {
    const WithoutGil released;
    const bool is_in_doubt = capture.is_symbolic || capture.program->observes_storage();
    return !is_in_doubt || !objection(capture.program->source(), inputs);
  }

  static Attempt try_capture(const Capture& capture, const Flattener& call, Exchange& exchange,
                             bool may_compile) {
    std::optional<std::vector<Datum>> more;
    if (!capture.takes_only_tensors() && !(more = capture.inputs(call, exchange))) return {};
    const std::vector<Datum>& inputs = more ? *more : call.tensors;
    try {
      if (may_compile)
        return is_admitted(capture, inputs) ? Attempt{run(*capture.program, inputs, exchange)}
                                            : Attempt();
      Attempt attempt{with_changes(exchange, [&](const ChangeListener& listener) {
        return capture.program->call_if_prepared(inputs, listener);
      })};
      attempt.lacks_plan = !attempt.outputs;
      return attempt;
    } catch (const Error& error) {
      // No capture writes anything before it has checked what Python code read from tensors.
      if (is_failed_assumption(error)) return {};
      if (capture.rerun.is_none() || !dynamic_cast<const ExecutionError*>(&error)) throw;
      return {.failure = std::current_exception()};
    } catch (const nb::python_error& error) {  // From an operator that has run in PyTorch.
      const nb::object kind = nb::module_::import_("fuseline._core").attr("ExecutionError");
      if (capture.rerun.is_none() || !error.matches(kind)) throw;
      return {.failure = std::current_exception()};
    }
  }

  nb::object result_of(Capture& capture, const Attempt& attempt, const Flattener& call,
                       Exchange& exchange, nb::handle args, nb::handle kwargs) {
    if (!attempt.outputs) {
      const nb::object handled = capture.rerun(args, kwargs ? nb::borrow(kwargs) : nb::dict());
      if (handled.is_none()) std::rethrow_exception(attempt.failure);
      return handled[0];
    }
    const std::vector<Datum>& outputs = *attempt.outputs;
    capture.used_at = ++clock_;
    if (last != capture.program) last = capture.program;
    const bool is_plain = capture.rebuild.is_none();
    nb::object result =
        is_plain ? exchange.export_outputs(outputs) : nb::object(exchange.export_all(outputs));
    if (exchange.may_drop_derivatives())
      result = exchange.guard_derivatives(std::move(result), nb::cast(call.objects));
    return is_plain ? result : capture.rebuild(result, args, kwargs ? kwargs : nb::none());
  }

  std::shared_ptr<Program> only_;
  size_t arity_ = 0;
  std::optional<Modes> modes_;  ///< The modes that a script has been compiled for.

  Captures captures_;
  int64_t clock_ = 0;

  /// Most programs need not know where their arguments lie in their storages, and do not ask.
  bool observes_storage_ = false;
};

/// A result may itself be None, so Python gets it in a tuple, and None if there is no result.
nb::object boxed(const nb::object& result) {
  return result.is_valid() ? nb::object(nb::make_tuple(result)) : nb::none();
}

PyObject* call_slot(PyObject* self, PyObject* args, PyObject* kwargs) {
  // nanobind turns C++ errors into Python's only on the way out of its own functions.
  try {
    try {
      return nb::cast<Dispatcher&>(nb::handle(self))
          .call(self, nb::borrow<nb::tuple>(args), kwargs)
          .release()
          .ptr();
    } catch (const nb::python_error&) {
      throw;
    } catch (const abi::__forced_unwind&) {
      sleep_until_exit();
    } catch (...) {
      nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); })();
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  return nullptr;
}

// A capture holds the globals and closures that its code has read, and those may hold the program.
int traverse_slot(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Dispatcher>(self)->traverse(visit, arg) : 0;
}

int clear_slot(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Dispatcher>(self)->clear();
  return 0;
}

}  // namespace

void bind_dispatcher(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)},
                                      {Py_tp_traverse, reinterpret_cast<void*>(traverse_slot)},
                                      {Py_tp_clear, reinterpret_cast<void*>(clear_slot)},
                                      {0, nullptr}};
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(slots))
      .def(
          "__init__",
          [](Dispatcher* self, bool takes_foreign, bool shares_threads) {
            new (self) Dispatcher;
            self->takes_foreign = takes_foreign;
            self->shares_threads = shares_threads;
          },
          nb::arg("takes_foreign"), nb::arg("shares_threads"))
      .def_rw("_last", &Dispatcher::last, nb::arg().none())
      .def("_serve_graph", &Dispatcher::serve_graph)
      .def("_run_graph", &Dispatcher::run_graph)
      .def("_serve_code",
           [](Dispatcher& self, nb::object parts_of, bool tells_twins) {
             self.parts_of = std::move(parts_of);
             self.tells_twins = tells_twins;
           })
      .def("_add_capture", &Dispatcher::add_capture)
      .def("_drop_capture", &Dispatcher::drop_capture)
      .def("_find_capture", &Dispatcher::find_capture)
      .def_prop_ro("_captures", &Dispatcher::captures)
      .def("_replay", [](Dispatcher& self, const nb::tuple& args,
                         const nb::dict& kwargs) { return boxed(self.replay(args, kwargs)); })
      .def("_replay_if_prepared",
           [](Dispatcher& self, const nb::tuple& args, const nb::dict& kwargs, nb::list waiting) {
             return boxed(self.replay_if_prepared(args, kwargs, std::move(waiting)));
           });
}

}  // namespace fuseline::python
