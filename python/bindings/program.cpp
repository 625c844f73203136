// Calls from Python. A whole small call takes about a microsecond, so all of one that has been seen
// before happens here, and `fuseline.Program` is asked only for the others.

#include "executor/program.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cxxabi.h>
#include "bindings.h"
#include "call_key.h"
#include "exchange.h"
#include "gil.h"
#include "openmp.h"
#include "ops/seed.h"
#include "support/error.h"
#include "support/log.h"
#include "support/ranges.h"

namespace fuseline::python {
namespace {

/// A capture of Python code, as `fuseline._entries.Entry` describes it.
struct Capture {
  Capture(nb::object made, Key of_call)
      : entry(std::move(made)),
        key(std::move(of_call)),
        rebuild(entry.attr("rebuild")),
        is_symbolic(nb::cast<bool>(entry.attr("is_symbolic"))) {
    if (const nb::object compiled = entry.attr("compiled"); !compiled.is_none())
      program = nb::cast<std::shared_ptr<Program>>(compiled);
    const auto positions = nb::cast<std::vector<int>>(entry.attr("integer_positions"));
    size_t integers = 0;
    for (size_t index = 0; index < key.words.size() && is_symbolic; ++index) {
      Key::Role& role = key.words[index].role;
      const int position = role == Key::Role::kInteger ? positions.at(integers++) : -1;
      if (position >= 0) open_integers.emplace_back(index, position);
      if (position >= 0 || role == Key::Role::kLayout) role = Key::Role::kOpen;
    }
  }

  /// Makes the call's tensors the inputs of `program`, by putting the open ints among them.
  void insert_integers(Flattener& flat) const {
    for (const auto& [word, position] : open_integers)
      flat.tensors.emplace(flat.tensors.begin() + position, flat.key.words[word].value);
  }

  bool has_plan(Flattener& flat) const {
    if (!program) return false;
    insert_integers(flat);
    const bool is_prepared = program->is_prepared(flat.tensors);
    std::erase_if(flat.tensors, [](const Datum& input) { return input.is<int64_t>(); });
    return is_prepared;
  }

  nb::object entry;
  Key key;

  /// Null if parts run in PyTorch. Then `rebuild` takes the arguments, and makes the whole call.
  std::shared_ptr<Program> program;
  nb::object rebuild;  ///< Makes the result from the tuple of outputs; None if that is plain.
  bool is_symbolic;
  std::vector<std::pair<size_t, int>> open_integers;  ///< Its word, and its place as an input.
  int64_t used_at = 0;
};

/// The GIL guards it. Python code can run at many points and let another thread change the
/// captures, so a call owns the one that it is looking at.
class Dispatcher {
 public:
  static constexpr size_t kMostCaptures = 128;

  /// This often, a call asks whether the user has dropped the module.
  static constexpr int64_t kCallsBetweenChecks = 64;

  /// With a `program`, every call goes to it. Without, calls are captured as needed.
  explicit Dispatcher(std::shared_ptr<Program> program)
      : last(program), only_(std::move(program)) {}

  nb::object call(nb::handle self, nb::tuple args, nb::handle kwargs, bool runs) {
    const OnPyTorchThreads threads(shares_threads);
    Exchange exchange;
    const bool has_keywords = kwargs && PyDict_Size(kwargs.ptr()) > 0;
    if (only_) {
      if (follows_modes) follow_modes(self);
      exchange.takes_foreign = takes_foreign;
      const std::shared_ptr<Program> program = only_;
      exchange.reads_storage = program->observes_storage();
      const nb::tuple given = args;
      const nb::object keywords = has_keywords ? nb::borrow(kwargs) : nb::none();
      if (calling.is_valid()) {
        args = nb::cast<nb::tuple>(calling.attr("flatten")(args, keywords));
      } else if (has_keywords || args.size() != arity) {
        args = nb::cast<nb::tuple>(self.attr("_order")(args, keywords));
      }
      nb::object result = finish(program, calling.is_valid() ? calling : nb::none(),
                                 exchange.import_all(args), exchange, runs);
      return runs ? exchange.guard_derivatives(std::move(result), given, kwargs) : result;
    }

    if (clock_ < kCallsBetweenChecks || clock_ % kCallsBetweenChecks == 0)
      self.attr("_source").attr("free_dropped_weights")();
    exchange.reads_storage = observes_storage_;
    Flattener flat(self, exchange, bakes_offsets_);
    flat.add_call(args, kwargs);
    const auto keywords = [&] { return has_keywords ? nb::borrow(kwargs) : nb::dict(); };

    // A plan's signature holds all that its capture assumed, so Python is asked only without one.
    std::shared_ptr<Capture> capture =
        find(flat.key, [&](const Capture& other) { return other.has_plan(flat); });
    if (!capture) capture = find_or_add(self, flat.key, args, keywords());
    // The capture may be the first to depend on what this call has not looked up.
    if (observes_storage_ && !exchange.reads_storage) return call(self, args, kwargs, runs);
    capture->used_at = ++clock_;
    nb::object result;
    if (capture->program) {
      if (last != capture->program) last = capture->program;
      capture->insert_integers(flat);
      result = finish(capture->program, capture->rebuild, flat.tensors, exchange, runs);
    } else {
      result = capture->rebuild(args, keywords(), runs);
    }
    return runs ? exchange.guard_derivatives(std::move(result), args, kwargs) : result;
  }

  /// Takes in a capture that was made elsewhere, for a call with arguments like these.
  void adopt(nb::handle self, nb::object entry, const nb::tuple& args, const nb::dict& kwargs) {
    const nb::object compiled = entry.attr("compiled");
    bakes_offsets_ |= nb::cast<bool>(entry.attr("bakes_offsets"));
    observes_storage_ |=
        bakes_offsets_ || (!compiled.is_none() && nb::cast<Program&>(compiled).observes_storage());
    Exchange exchange;
    exchange.reads_storage = observes_storage_;
    Flattener flat(self, exchange, bakes_offsets_);
    flat.add_call(args, kwargs);
    captures_.emplace_back(flat.key.hash, std::make_shared<Capture>(std::move(entry), flat.key));
    captures_.back().second->used_at = ++clock_;
  }

  std::vector<nb::object> entries() const {
    return mapped(captures_, [](const auto& capture) { return capture.second->entry; });
  }

  void replace_only(std::shared_ptr<Program> program) { last = only_ = std::move(program); }

  std::shared_ptr<Program> last;
  size_t arity = 0;            ///< Of the only program.
  bool takes_foreign = false;  ///< It has a fallback.
  bool follows_modes = false;  ///< It is a script, which obeys PyTorch's default dtype.
  nb::object calling;  ///< A `fuseline._calling.Calling`, if the only program's calls are nested.
  bool shares_threads = false;  ///< With PyTorch.

 private:
  void follow_modes(nb::handle self) {
    if (const Modes now = present_modes(); now != modes_) {
      self.attr("_follow_modes")();
      modes_ = now;
    }
  }

  std::shared_ptr<Capture> find(const Key& key, const auto& admits) const {
    for (size_t index = 0; index < captures_.size(); ++index) {  // NOLINT(modernize-loop-convert)
      if (captures_[index].first != key.hash) continue;
      std::shared_ptr<Capture> capture = captures_[index].second;
      if (capture->key.covers(key) && (!capture->is_symbolic || admits(*capture))) return capture;
    }
    return nullptr;
  }

  std::shared_ptr<Capture> find_or_add(nb::handle self, const Key& key, const nb::tuple& args,
                                       const nb::object& kwargs) {
    const auto admits = [&](const Capture& other) {
      return nb::cast<bool>(other.entry.attr("admits")(args, kwargs));
    };
    std::shared_ptr<Capture> capture = find(key, admits);
    const auto add_if_missing = [&] {
      capture = find(key, admits);
      if (capture) return;
      nb::list relatives;
      for (const auto& [hash, other] : captures_) {
        if (hash == key.hash && other->key.is_related(key)) relatives.append(other->entry);
      }
      adopt(self, self.attr("_capture")(args, kwargs, relatives), args,
            nb::borrow<nb::dict>(kwargs));
      capture = captures_.back().second;
      if (captures_.size() > kMostCaptures) evict(self);
    };
    if (!capture) self.attr("_exclusively")(nb::cpp_function(add_if_missing));
    return capture;
  }

  void evict(nb::handle self) {
    const auto oldest = std::ranges::min_element(
        captures_, std::less(), [](const auto& capture) { return capture.second->used_at; });
    const std::shared_ptr<Capture> evicted = oldest->second;
    captures_.erase(oldest);
    self.attr("_retire")(evicted->entry);
  }

  static nb::object finish(const std::shared_ptr<Program>& program, nb::handle rebuild,
                           const std::vector<Datum>& arguments, Exchange& exchange, bool runs) {
    std::vector<Datum> outputs;
    std::vector<std::pair<Tensor, Tensor>> changes;
    {
      const WithoutGil released;
      if (runs) {
        outputs = (*program)(arguments, [&](const Tensor& argument, const Tensor& now) {
          exchange.require_writable(argument);
          changes.emplace_back(argument, now);
        });
      } else {
        program->prepare(arguments);
      }
    }
    for (const auto& [argument, now] : changes) exchange.apply_change(argument, now);
    if (!runs) return nb::make_tuple(program, exchange.export_all(arguments));
    if (rebuild.is_none()) return exchange.export_outputs(outputs);
    return rebuild(exchange.export_all(outputs));
  }

  std::shared_ptr<Program> only_;
  std::vector<std::pair<size_t, std::shared_ptr<Capture>>> captures_;  ///< By their keys' hashes.
  int64_t clock_ = 0;
  Modes modes_{};

  // Most programs need not know where their arguments lie in their storages, and do not ask.
  bool observes_storage_ = false;
  bool bakes_offsets_ = false;  ///< Python code has read an offset, so keys must hold them.
};

/// A draw from PyTorch's generator, so that `torch.manual_seed` governs Fuseline's numbers too.
bool seed_from_torch(int64_t& seed) {
  const WithGil gil;
  const nb::handle torch = imported_module("torch");
  if (torch)
    seed = nb::cast<int64_t>(
        torch.attr("randint")(INT64_MAX, nb::tuple(), nb::arg("device") = "cpu").attr("item")());
  return torch.is_valid();
}

PyObject* call_slot(PyObject* self, PyObject* args, PyObject* kwargs) {
  // nanobind turns C++ errors into Python's only on the way out of its own functions.
  try {
    try {
      return nb::cast<Dispatcher&>(nb::handle(self))
          .call(self, nb::borrow<nb::tuple>(args), kwargs, true)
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

}  // namespace

void bind_program(nb::module_& module) {
  set_seed_source(seed_from_torch);
  bind_fallback(module);
  module.def("is_logging", is_logging);
  module.def("log", [](const char* text) { log_line(text); });
  nb::class_<Program>(module, "Compiled")
      .def(
          "__init__",
          [](Program* self, const GraphHandle& handle, std::optional<int> threads,
             bool shares_state, bool exact, nb::object fallback) {
            new (self) Program(*handle.graph,
                               {threads, shares_state, exact, as_fallback(std::move(fallback))});
          },
          nb::arg("graph"), nb::arg("threads").none(), nb::arg("shares_state") = false,
          nb::arg("exact") = false, nb::arg("fallback") = nb::none())
      .def_prop_ro("graph",
                   [](const Program& self) {
                     const WithoutGil released;
                     return GraphHandle::of(self.graph());
                   })
      .def_prop_ro("stats", [](const Program& self) {
        const Stats stats = self.stats();
        return nb::make_tuple(stats.kernels, stats.compilations, stats.compile_seconds,
                              stats.arena_bytes);
      });

  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)},
                                      {0, nullptr}};
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(slots))
      .def(nb::init<std::shared_ptr<Program>>(), nb::arg("only").none())
      .def_rw("_last", &Dispatcher::last, nb::arg().none())
      .def_rw("_takes_foreign", &Dispatcher::takes_foreign)
      .def_rw("_arity", &Dispatcher::arity)
      .def_rw("_follows_modes", &Dispatcher::follows_modes)
      .def("_replace_only", &Dispatcher::replace_only)
      .def_rw("_calling", &Dispatcher::calling)
      .def_rw("_shares_threads", &Dispatcher::shares_threads)
      .def_prop_ro("_entries", &Dispatcher::entries)
      .def("_adopt",
           [](nb::pointer_and_handle<Dispatcher> self, nb::object entry, const nb::tuple& args,
              const nb::dict& kwargs) { self.p->adopt(self.h, std::move(entry), args, kwargs); })
      .def("_prepare",
           [](nb::pointer_and_handle<Dispatcher> self, nb::tuple args, const nb::dict& kwargs) {
             return self.p->call(self.h, std::move(args), kwargs, false);
           });
}

}  // namespace fuseline::python
