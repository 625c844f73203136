// Calls from Python. A whole small call takes about a microsecond, so all of one that has been seen
// before happens here, and `fuseline.Program` is asked only for the others.

#include "executor/program.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include <bit>
#include <unordered_map>

#include "bindings.h"
#include "exchange.h"
#include "ops/seed.h"
#include "support/error.h"
#include "support/hash.h"

namespace fuseline::python {
namespace {

/// Everything about a call that a capture may have baked in.
struct Key {
  std::vector<int64_t> words;
  std::vector<nb::object> objects;  ///< Compared by type and `==`.

  bool operator==(const Key& other) const {
    return words == other.words &&
           std::ranges::equal(objects, other.objects, [](const nb::object& a, const nb::object& b) {
             return a.is(b) || (a.type().is(b.type()) && a.equal(b));
           });
  }

  size_t hash() const {
    size_t seed = 0;
    for (const int64_t word : words) seed = hash_combine(seed, word);
    return seed;
  }
};

/// Takes a call's arguments apart into its key and its tensors, in the order of PyTorch's pytrees.
class Flattener {
 public:
  Flattener(nb::handle program, Exchange& exchange) : program_(program), exchange_(exchange) {
    key.words.reserve(32);
    tensors.reserve(4);
    held_.reserve(4);
  }

  void add(nb::handle object, int depth = 0) {
    require(depth < kMaxNesting, "an argument is nested more than {} deep", kMaxNesting);
    PyObject* raw = object.ptr();
    if (Exchange::is_tensor(object)) return add_tensor(object);
    key.words.push_back(reinterpret_cast<intptr_t>(Py_TYPE(raw)));

    if (PyTuple_CheckExact(raw) || PyList_CheckExact(raw)) {
      key.words.push_back(PySequence_Fast_GET_SIZE(raw));
      for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(raw); ++index)
        add(PySequence_Fast_GET_ITEM(raw, index), depth + 1);
    } else if (PyDict_CheckExact(raw)) {
      key.words.push_back(PyDict_Size(raw));
      for (const auto [name, value] : nb::borrow<nb::dict>(object)) {
        key.objects.push_back(nb::borrow(name));
        add(value, depth + 1);
      }
    } else if (PyFloat_Check(raw)) {
      key.words.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(raw)));
    } else if (PyLong_Check(raw) || PyUnicode_Check(raw) || object.is_none()) {
      key.words.push_back(PyObject_Hash(raw));
      key.objects.push_back(nb::borrow(object));
    } else {
      const nb::object parts = program_.attr("_take_apart")(object);
      key.objects.emplace_back(parts[0]);
      add(nb::object(parts[1]), depth + 1);
    }
  }

  /// PyTorch's settings that change what an operator computes.
  void add_modes() {
    static const nb::handle core = nb::module_::import_("torch._C").release();
    static const nb::handle default_dtype = nb::object(core.attr("get_default_dtype")).release();
    static const nb::handle is_autocasting =
        nb::object(core.attr("_is_any_autocast_enabled")).release();
    for (const nb::handle getter : {default_dtype, is_autocasting}) {
      key.words.push_back(reinterpret_cast<intptr_t>(getter().ptr()));  // Each is a singleton.
    }
  }

  Key key;
  std::vector<Datum> tensors;

 private:
  void add_tensor(nb::handle object) {
    // Python code can ask whether two of its arguments are one object.
    const auto is_same = [&](const nb::object& other) { return other.is(object); };
    key.words.push_back(std::find_if(held_.begin(), held_.end(), is_same) - held_.begin());
    held_.push_back(nb::borrow(object));
    const auto& tensor = tensors.emplace_back(exchange_.import_tensor(object)).as<Tensor>();
    key.words.push_back(static_cast<int64_t>(tensor.dtype()));
    key.words.push_back(std::ssize(tensor.sizes()));
    for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
      key.words.push_back(tensor.sizes()[dim]);
      key.words.push_back(tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim]);
    }
  }

  nb::handle program_;
  Exchange& exchange_;
  std::vector<nb::object> held_;  ///< Another thread may take them out of their containers.
};

class Dispatcher {
 public:
  /// With a `program`, every call goes to it. Without, each key gets a capture of its own.
  explicit Dispatcher(std::shared_ptr<Program> program)
      : last(program), only_(std::move(program)) {}

  nb::object call(nb::handle self, nb::tuple args, nb::handle kwargs, bool runs) {
    Exchange exchange;
    const bool has_keywords = kwargs && PyDict_Size(kwargs.ptr()) > 0;
    if (only_) {
      if (has_keywords) args = nb::cast<nb::tuple>(self.attr("_order")(args, kwargs));
      return finish(self, {only_, nb::none()}, exchange.import_all(args), exchange, runs);
    }

    Flattener flat(self, exchange);
    flat.add(args);
    if (has_keywords) flat.add(kwargs, 1);
    flat.add_modes();
    const Capture* capture = find(flat.key);
    if (!capture)
      capture = add_capture(self, flat.key, args, has_keywords ? nb::borrow(kwargs) : nb::dict());
    if (!capture->program)
      return capture->rebuild(args, has_keywords ? nb::borrow(kwargs) : nb::dict(), runs);
    if (last != capture->program) last = capture->program;
    return finish(self, *capture, flat.tensors, exchange, runs);
  }

  std::shared_ptr<Program> last;

 private:
  struct Capture {
    /// Null if parts run in PyTorch. Then `rebuild` takes the arguments, and makes the whole call.
    std::shared_ptr<Program> program;
    nb::object rebuild;  ///< Makes the result from the tuple of outputs; None if that is plain.
  };

  const Capture* find(const Key& key) const {
    // Comparing objects can run Python code, and so let another thread add a capture.
    const auto found = captures_.find(key.hash());
    if (found == captures_.end()) return nullptr;
    const auto& candidates = found->second;
    for (size_t index = 0; index < candidates.size(); ++index) {
      if (candidates[index].first == key) return &candidates[index].second;
    }
    return nullptr;
  }

  const Capture* add_capture(nb::handle self, const Key& key, const nb::tuple& args,
                             const nb::object& kwargs) {
    const Capture* capture = nullptr;
    const auto add_if_missing = [&] {
      capture = find(key);
      if (capture) return;
      const nb::object made = self.attr("_capture")(args, kwargs);
      capture = &captures_[key.hash()]
                     .emplace_back(key, Capture{made[0].is_none()
                                                    ? nullptr
                                                    : nb::cast<std::shared_ptr<Program>>(made[0]),
                                                made[1]})
                     .second;
    };
    self.attr("_exclusively")(nb::cpp_function(add_if_missing));
    return capture;
  }

  static nb::object finish(nb::handle self, const Capture& capture,
                           const std::vector<Datum>& arguments, Exchange& exchange, bool runs) {
    if (runs && exchange.wants_gradients) self.attr("_warn_of_gradients")();
    std::vector<Datum> outputs;
    std::vector<std::pair<Tensor, Tensor>> changes;
    {
      const nb::gil_scoped_release release;
      if (runs) {
        outputs = (*capture.program)(arguments, [&](const Tensor& argument, const Tensor& now) {
          exchange.require_writable(argument);
          changes.emplace_back(argument, now);
        });
      } else {
        capture.program->prepare(arguments);
      }
    }
    for (const auto& [argument, now] : changes) exchange.apply_change(argument, now);
    if (!runs) return nb::make_tuple(capture.program, exchange.export_all(arguments));
    if (capture.rebuild.is_none()) return exchange.export_outputs(outputs);
    return capture.rebuild(exchange.export_all(outputs));
  }

  std::shared_ptr<Program> only_;
  std::unordered_map<size_t, std::deque<std::pair<Key, Capture>>> captures_;
};

/// A draw from PyTorch's generator, so that `torch.manual_seed` governs Fuseline's numbers too.
bool seed_from_torch(int64_t& seed) {
  const nb::gil_scoped_acquire acquire;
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
  nb::class_<Program>(module, "Compiled")
      .def(
          "__init__",
          [](Program* self, const GraphHandle& handle, std::optional<int> threads,
             bool shares_state,
             bool exact) { new (self) Program(*handle.graph, {threads, shares_state, exact}); },
          nb::arg("graph"), nb::arg("threads").none(), nb::arg("shares_state") = false,
          nb::arg("exact") = false)
      .def_prop_ro("graph", [](const Program& self) { return GraphHandle::of(self.graph()); })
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
      .def("_prepare",
           [](nb::pointer_and_handle<Dispatcher> self, nb::tuple args, const nb::dict& kwargs) {
             return self.p->call(self.h, std::move(args), kwargs, false);
           });
}

}  // namespace fuseline::python
