#pragma once

// What decides whether a capture of Python code serves a call.

#include <array>
#include <bit>
#include <vector>

#include "bindings.h"
#include "exchange.h"
#include "fuseline/support/error.h"
#include "support/hash.h"

namespace fuseline::python {

/// PyTorch's default dtype, and the one that it autocasts to, or else `False`. Each is a singleton.
using Modes = std::array<intptr_t, 2>;
inline Modes present_modes() {
  const auto getter = [](const char* name) {
    return nb::object(nb::module_::import_("fuseline._torch_private").attr(name)).release();
  };
  static const nb::handle default_dtype = getter("get_default_dtype");
  static const nb::handle is_autocasting = getter("is_any_autocast_enabled");
  static const nb::handle autocast_dtype = getter("autocast_dtype");
  const auto answer = [](nb::handle question) {
    const nb::object result = nb::steal(PyObject_CallNoArgs(question.ptr()));
    if (!result.is_valid()) throw nb::python_error();
    return result.ptr();
  };
  PyObject* const cast = answer(is_autocasting) == Py_True ? answer(autocast_dtype) : Py_False;
  return {reinterpret_cast<intptr_t>(answer(default_dtype)), reinterpret_cast<intptr_t>(cast)};
}

/// Everything about a call that a capture may have baked in.
struct Key {
  /// A capture with symbolic sizes takes any layouts of the tensors, and perhaps any value of some
  /// ints.
  enum class Role : uint8_t { kStructure, kLayout, kInteger, kDynamic };

  struct Word {
    int64_t value;
    Role role;
  };

  void add(int64_t value, Role role = Role::kStructure) {
    // Filling it in place avoids a temporary, whose copy shows in the time of a small call.
    Word& word = words.emplace_back();
    word.value = value;
    word.role = role;
    if (role == Role::kStructure) hash = hash_combine(hash, value);
  }

  /// Whether `call` differs at most in what is dynamic here.
  bool covers(const Key& call) const {
    const auto is_alike = [](const Word& own, const Word& other) {
      return own.value == other.value || own.role == Role::kDynamic;
    };
    const auto is_equal = [](const nb::object& a, const nb::object& b) {
      return a.is(b) || (a.type().is(b.type()) && a.equal(b));
    };
    return std::ranges::equal(words, call.words, is_alike) &&
           std::ranges::equal(objects, call.objects, is_equal);
  }

  std::vector<Word> words;
  std::vector<nb::object> objects;  ///< Compared by type and `==`.
  size_t hash = 0;                  ///< The hash of the structure alone.
};

/// Takes a call's arguments apart into its key and its tensors. It meets the leaves in the order
/// that `parts_of` gives, and only saves the time of asking that about the usual containers.
class Flattener {
 public:
  /// `parts_of` is `fuseline._capture.arguments.parts_of`. With `tells_twins`, the key says which
  /// tensors are one object, and which have attributes.
  Flattener(nb::handle parts_of, Exchange& exchange, bool tells_twins)
      : parts_of_(parts_of), exchange_(exchange), tells_twins_(tells_twins) {
    key.words.reserve(32);
    tensors.reserve(4);
    objects.reserve(4);
  }

  void add_call(nb::handle args, nb::handle kwargs) {
    add(args);
    if (kwargs && PyDict_Size(kwargs.ptr()) > 0) add(kwargs, 1);
    add_modes();
  }

  void add(nb::handle object, int depth = 0) {
    require(depth < kMaxNesting, "an argument is nested more than {} deep", kMaxNesting);
    PyObject* raw = object.ptr();
    if (Exchange::is_tensor(object)) return add_tensor(object);
    key.add(reinterpret_cast<intptr_t>(Py_TYPE(raw)));

    if (PyTuple_CheckExact(raw) || PyList_CheckExact(raw)) {
      key.add(PySequence_Fast_GET_SIZE(raw));
      for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(raw); ++index)
        add(PySequence_Fast_GET_ITEM(raw, index), depth + 1);
    } else if (PyDict_CheckExact(raw)) {
      key.add(PyDict_Size(raw));
      for (const auto [name, value] : nb::borrow<nb::dict>(object)) {
        key.objects.push_back(nb::borrow(name));
        add(value, depth + 1);
      }
    } else if (PyFloat_Check(raw)) {
      key.add(std::bit_cast<int64_t>(PyFloat_AsDouble(raw)));
    } else if (int64_t value = 0; PyLong_CheckExact(raw) && nb::try_cast(object, value)) {
      key.add(value, Key::Role::kInteger);
    } else if (PyLong_Check(raw) || PyUnicode_Check(raw) || object.is_none()) {
      key.add(PyObject_Hash(raw));
      key.objects.push_back(nb::borrow(object));
    } else {
      add_parts(object, depth);
    }
  }

  /// PyTorch's settings that change what an operator computes.
  void add_modes() {
    for (const intptr_t mode : present_modes()) {
      key.add(mode);
    }
  }

  Key key;
  std::vector<Datum> tensors;
  std::vector<nb::object> objects;  ///< The owners of `tensors`, which another thread may drop.

 private:
  void add_parts(nb::handle object, int depth) {
    // An object that is met again, as in a cycle, counts as its place.
    const auto place = std::ranges::find(visited_, object.ptr(), &nb::object::ptr);
    key.add(place - visited_.begin());
    if (place != visited_.end()) return;
    const nb::object parts = parts_of_(object);
    key.objects.emplace_back(parts[0]);
    if (nb::len(nb::object(parts[1])) == 0) return;
    visited_.push_back(nb::borrow(object));
    add(nb::object(parts[1]), depth + 1);
  }

  static bool has_attributes(nb::handle object) {
    PyObject** attributes = _PyObject_GetDictPtr(object.ptr());
    return attributes && *attributes && PyDict_GET_SIZE(*attributes) > 0;
  }

  void add_tensor(nb::handle object) {
    if (tells_twins_) {
      const auto twin = std::ranges::find(objects, object.ptr(), &nb::object::ptr);
      key.add(2 * (twin - objects.begin()) + has_attributes(object));
    }
    objects.push_back(nb::borrow(object));
    if (Exchange::is_subclass(object)) key.objects.emplace_back(parts_of_(object)[0]);
    const Datum& datum = tensors.emplace_back(exchange_.import(object));
    if (datum.is<Opaque>()) {
      key.objects.emplace_back(parts_of_(object)[0]);
      return;
    }
    const auto& tensor = datum.as<Tensor>();
    key.add(2 * static_cast<int64_t>(tensor.dtype()) + tensor.provenance.is_conjugate);
    key.add(std::ssize(tensor.sizes()));
    for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
      key.add(tensor.sizes()[dim], Key::Role::kLayout);
      key.add(tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim], Key::Role::kLayout);
    }
  }

  nb::handle parts_of_;
  Exchange& exchange_;
  bool tells_twins_;
  std::vector<nb::object> visited_;
};

}  // namespace fuseline::python
