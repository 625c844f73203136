#include "window.h"

#include <dlfcn.h>

#include <optional>
#include <span>

#include "fuseline/support/error.h"

namespace fuseline::python {
namespace {

/// A function of PyTorch's stable C interface. It takes an `at::Tensor*`, which points to a pointer
/// to the tensor's implementation, and returns 0 if it succeeds.
template <class Result>
using Getter = int32_t (*)(void* const* tensor, Result* result);

template <class Result>
Getter<Result> getter(const char* name) {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* found = library ? dlsym(library, name) : nullptr;
  require<Unsupported>(found != nullptr, "this release of PyTorch lacks {}", name);
  return reinterpret_cast<Getter<Result>>(found);
}

/// Like a `Window`, but with the tensor's own sizes and strides.
struct Borrowed {
  const void* address;
  int32_t dtype;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

std::optional<Borrowed> borrow_window(nb::handle tensor) {
  static const auto get_address = getter<const void*>("torch_get_const_data_ptr");
  static const auto get_dtype = getter<int32_t>("aoti_torch_get_dtype");
  static const auto get_rank = getter<int64_t>("aoti_torch_get_dim");
  static const auto get_sizes = getter<int64_t*>("aoti_torch_get_sizes");
  static const auto get_strides = getter<int64_t*>("aoti_torch_get_strides");
  static PyObject* const attribute =
      nb::object(nb::module_::import_("fuseline._torch_private").attr("implementation_address"))
          .release()
          .ptr();

  const nb::object number =
      nb::steal(Py_TYPE(attribute)->tp_descr_get(attribute, tensor.ptr(), nullptr));
  if (!number.is_valid()) throw nb::python_error();
  void* const handle = PyLong_AsVoidPtr(number.ptr());
  const void* address = nullptr;
  int32_t dtype = 0;
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  if (get_address(&handle, &address) || get_dtype(&handle, &dtype) || get_rank(&handle, &rank) ||
      get_sizes(&handle, &sizes) || get_strides(&handle, &strides)) {
    return std::nullopt;
  }
  return Borrowed{address, dtype, {sizes, sizes + rank}, {strides, strides + rank}};
}

}  // namespace

Window Window::of(nb::handle tensor) {
  const std::optional<Borrowed> now = borrow_window(tensor);
  require<Unsupported>(now.has_value(), "a tensor has no memory of its own");
  return {now->address, now->dtype, Dims(now->sizes.begin(), now->sizes.end()),
          Dims(now->strides.begin(), now->strides.end())};
}

bool Window::is_that_of(nb::handle tensor) const {
  const std::optional<Borrowed> now = borrow_window(tensor);
  return now && now->address == address && now->dtype == dtype &&
         std::ranges::equal(now->sizes, sizes) && std::ranges::equal(now->strides, strides);
}

}  // namespace fuseline::python
