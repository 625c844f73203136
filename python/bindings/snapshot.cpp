#include "snapshot.h"

#include <nanobind/stl/vector.h>

#include <bit>
#include <unordered_map>

#include "window.h"

namespace fuseline::python {
namespace {

/// Stands for an entry or a variable that has no value. It is never freed.
PyObject* absent() {
  static PyObject* const object =
      PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  return object;
}

#if PY_VERSION_HEX < 0x030C0000

/// Points to a positive number that changes with each change of `dict`, or is null.
const uint64_t* version_of(PyObject* dict, bool /*is_scope*/) {
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}

#else

/// Later Pythons keep no such number, but tell a watcher of changes. Only scopes are watched, since
/// the attributes of an object may change without passing through its dict.
const uint64_t* version_of(PyObject* dict, bool is_scope) {
  static auto& versions = *new std::unordered_map<PyObject*, uint64_t>;
  static const int watcher =
      PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* changed, PyObject*, PyObject*) {
        const auto found = versions.find(changed);
        if (found == versions.end()) return 0;
        ++found->second;
        if (event == PyDict_EVENT_DEALLOCATED) versions.erase(found);
        return 0;
      });
  if (watcher < 0) PyErr_Clear();  // Others have taken all the watchers.
  if (watcher < 0 || !is_scope || PyDict_Watch(watcher, dict) != 0) return nullptr;
  return &versions.try_emplace(dict, 1).first->second;
}

#endif

PyTypeObject* as_class(PyObject* object) { return reinterpret_cast<PyTypeObject*>(object); }

/// Whether code could not tell the two apart: they are one object, or equal immutable values.
bool is_same(PyObject* now, PyObject* saved) {
  if (now == saved) return true;
  if (!now) return saved == absent();
  if (Py_TYPE(now) != Py_TYPE(saved)) return false;
  if (PyFloat_CheckExact(now)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(now)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(saved));
  }
  if (PyTuple_CheckExact(now)) {
    return std::equal(&PyTuple_GET_ITEM(now, 0), &PyTuple_GET_ITEM(now, PyTuple_GET_SIZE(now)),
                      &PyTuple_GET_ITEM(saved, 0),
                      &PyTuple_GET_ITEM(saved, PyTuple_GET_SIZE(saved)), is_same);
  }
  const bool is_value =
      PyLong_CheckExact(now) || PyUnicode_CheckExact(now) || PyBytes_CheckExact(now);
  return is_value && PyObject_RichCompareBool(now, saved, Py_EQ) == 1;
}

bool has_same_entries(PyObject* now, PyObject* saved) {
  if (PyDict_GET_SIZE(now) != PyDict_GET_SIZE(saved)) return false;
  Py_ssize_t positions[2] = {};
  PyObject* keys[2];
  PyObject* values[2];
  while (PyDict_Next(now, &positions[0], &keys[0], &values[0]) &&
         PyDict_Next(saved, &positions[1], &keys[1], &values[1])) {
    if (!is_same(keys[0], keys[1]) || !is_same(values[0], values[1])) return false;
  }
  return true;
}

/// Python adds `__slotnames__` to a class when it first copies or pickles an instance.
bool has_same_attributes(PyTypeObject* now, PyObject* saved) {
  if (has_same_entries(now->tp_dict, saved)) return true;
  const nb::object attributes = nb::steal(PyDict_Copy(now->tp_dict));
  if (!attributes.is_valid()) throw nb::python_error();
  attributes.attr("pop")("__slotnames__", nb::none());
  return has_same_entries(attributes.ptr(), saved);
}

bool has_named_entries(PyObject* now, PyObject* saved) {
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(saved, &position, &key, &value)) {
    if (!is_same(PyDict_GetItem(now, key), value)) return false;
  }
  return true;
}

}  // namespace

void Snapshot::add(Kind kind, nb::handle subject, nb::handle saved) {
  facts_.push_back({kind, subject.ptr(), saved.ptr()});
  if (kind == Kind::kDict || kind == Kind::kEntries)
    facts_.back().dict_version = version_of(subject.ptr(), kind == Kind::kEntries);
}

bool Snapshot::agrees(const Fact& fact) {
  PyObject* subject = fact.subject;
  switch (fact.kind) {
    case Kind::kDict: return has_same_entries(subject, fact.saved);
    case Kind::kEntries: return has_named_entries(subject, fact.saved);
    case Kind::kClass: return has_same_attributes(as_class(subject), fact.saved);
    case Kind::kCell: return is_same(PyCell_GET(subject), fact.saved);
    case Kind::kFunction: {
      PyObject* defaults = PyFunction_GET_DEFAULTS(subject);
      return PyFunction_GET_CODE(subject) == PyTuple_GET_ITEM(fact.saved, 0) &&
             (defaults ? defaults : Py_None) == PyTuple_GET_ITEM(fact.saved, 1);
    }
    case Kind::kList: {
      PyObject** items = PySequence_Fast_ITEMS(subject);
      PyObject** saved = PySequence_Fast_ITEMS(fact.saved);
      return std::equal(items, items + Py_SIZE(subject), saved, saved + Py_SIZE(fact.saved),
                        is_same);
    }
    case Kind::kWindow: return nb::inst_ptr<Window>(fact.saved)->is_that_of(subject);
    case Kind::kCall: break;
  }
  const nb::object result = nb::steal(PyObject_CallNoArgs(subject));
  if (result.is_valid()) return is_same(result.ptr(), fact.saved);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return fact.saved == absent();
}

bool Snapshot::holds(Fact& fact) {
  uint64_t version = fact.dict_version ? *fact.dict_version : 0;
  if (fact.kind == Kind::kClass) version = as_class(fact.subject)->tp_version_tag;
  if (version != 0 && version == fact.version) return true;
  if (!agrees(fact)) return false;
  fact.version = version;
  return true;
}

bool Snapshot::holds() {
  // A large model's kernels have pushed all these objects out of the caches since the last call.
  static constexpr size_t kAhead = 16;
  for (size_t number = 0; number < facts_.size(); ++number) {
    if (number + kAhead < facts_.size()) {
      const Fact& later = facts_[number + kAhead];
      __builtin_prefetch(later.subject);
    }
    if (!holds(facts_[number])) return false;
  }
  return true;
}

std::vector<size_t> Snapshot::changed() {
  std::vector<size_t> numbers;
  for (size_t number = 0; number < facts_.size(); ++number) {
    if (!holds(facts_[number])) numbers.push_back(number);
  }
  return numbers;
}

void bind_snapshot(nb::module_& module) {
  using enum Snapshot::Kind;
  module.attr("ABSENT") = nb::handle(absent());
  nb::class_<Window>(module, "Window")
      .def("__init__",
           [](Window* self, nb::handle tensor) { new (self) Window(Window::of(tensor)); })
      .def("is_that_of", &Window::is_that_of)
      .def_prop_ro("address",
                   [](const Window& self) { return reinterpret_cast<uintptr_t>(self.address); });

  nb::class_<Snapshot> snapshot(module, "Snapshot");
  snapshot.def(nb::init<>())
      .def("holds", nb::overload_cast<>(&Snapshot::holds))
      .def("changed", &Snapshot::changed);
  snapshot.def("add_dict", [](Snapshot& self, const nb::dict& now, const nb::dict& saved) {
    self.add(kDict, now, saved);
  });
  snapshot.def("add_entries", [](Snapshot& self, const nb::dict& now, const nb::dict& saved) {
    self.add(kEntries, now, saved);
  });
  snapshot.def("add_class", [](Snapshot& self, const nb::type_object& now, const nb::dict& saved) {
    if (PyType_HasFeature(as_class(now.ptr()), Py_TPFLAGS_HEAPTYPE) == 0)
      throw nb::type_error("a built-in class cannot change");
    self.add(kClass, now, saved);
  });
  snapshot.def("add_list", [](Snapshot& self, const nb::list& now, const nb::list& saved) {
    self.add(kList, now, saved);
  });
  snapshot.def("add_function", [](Snapshot& self, nb::handle function, const nb::tuple& saved) {
    if (!PyFunction_Check(function.ptr()) || saved.size() != 2)
      throw nb::type_error("expected a function and a pair");
    self.add(kFunction, function, saved);
  });
  snapshot.def("add_window", [](Snapshot& self, nb::handle tensor, nb::handle_t<Window> saved) {
    self.add(kWindow, tensor, saved);
  });
  const auto any = nb::arg().none();
  snapshot.def(
      "add_cell",
      [](Snapshot& self, nb::handle cell, nb::handle saved) {
        if (!PyCell_Check(cell.ptr())) throw nb::type_error("expected a cell");
        self.add(kCell, cell, saved);
      },
      any, any);
  snapshot.def(
      "add_call",
      [](Snapshot& self, nb::handle function, nb::handle saved) {
        self.add(kCall, function, saved);
      },
      any, any);
}

}  // namespace fuseline::python
