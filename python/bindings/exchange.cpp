#include "exchange.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dlpack.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "gil.h"
#include "ops/sym.h"
#include "tensor/guards.h"

namespace fuseline::python {
namespace {

/// A class of a library that Fuseline never imports itself. It is looked up once that is there.
class LazyClass {
 public:
  constexpr LazyClass(const char* module, const char* name) : module_(module), name_(name) {}

  PyTypeObject* get() {
    if (const nb::handle module = type_ ? nb::handle() : imported_module(module_);
        module && nb::hasattr(module, name_)) {
      type_ = reinterpret_cast<PyTypeObject*>(nb::object(module.attr(name_)).release().ptr());
    }
    return type_;
  }

  bool has_instance(nb::handle object) { return get() && PyObject_TypeCheck(object.ptr(), type_); }

 private:
  const char* module_;
  const char* name_;
  PyTypeObject* type_ = nullptr;
};

constinit LazyClass torch_tensor("torch", "Tensor");
constinit LazyClass torch_parameter("torch.nn", "Parameter");
constinit LazyClass torch_device("torch", "device");
constinit LazyClass torch_dtype("torch", "dtype");
constinit LazyClass numpy_array("numpy", "ndarray");
constinit LazyClass numpy_scalar("numpy", "generic");

/// PyTorch's C functions for DLPack, or null if this release lacks them.
const dlpack::ExchangeApi* torch_api() {
  static const auto* api = []() -> const dlpack::ExchangeApi* {
    const nb::object capsule =
        nb::getattr(nb::handle(reinterpret_cast<PyObject*>(torch_tensor.get())),
                    "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* found = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return found->version.major == dlpack::kMajorVersion && found->view_object ? found : nullptr;
  }();
  return api;
}

DLDataType to_dlpack(DType dtype) {
  uint8_t code = is_floating(dtype) ? kDLFloat : kDLInt;
  if (is_unsigned(dtype)) code = dtype == DType::kBool ? dlpack::kBoolCode : uint8_t{kDLUInt};
  if (is_complex(dtype)) code = kDLComplex;
  if (dtype == DType::kBFloat16) code = kDLBfloat;
  return {code, static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

[[noreturn]] void refuse(nb::handle object, const char* attribute) {
  fail<Unsupported>("a tensor whose {} is {} is not supported", attribute,
                    nb::str(nb::object(object.attr(attribute))).c_str());
}

/// The owner of an imported tensor owns nothing, and points to the Python object.
Tensor borrow(nb::handle object, const DLTensor& from) {
  if (from.device.device_type != kDLCPU) refuse(object, "device");
  for (const DTypeInfo& entry : kDTypes) {
    const DLDataType dtype = to_dlpack(entry.dtype);
    if (dtype.code != from.dtype.code || dtype.bits != from.dtype.bits) continue;
    return {entry.dtype, Dims(from.shape, from.shape + from.ndim),
            Dims(from.strides, from.strides + from.ndim),
            static_cast<char*>(from.data) + from.byte_offset,
            std::shared_ptr<void>(std::shared_ptr<void>(), object.ptr())};
  }
  refuse(object, "dtype");
}

/// Through the Python protocols, which is slower than `torch_api`.
std::optional<Tensor> try_to_borrow(nb::handle object, nb::handle exporter) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(exporter, array, false)) return std::nullopt;
  return borrow(object, {const_cast<void*>(array.data()),
                         {static_cast<DLDeviceType>(array.device_type()), 0},
                         static_cast<int>(array.ndim()),
                         {array.dtype().code, array.dtype().bits, 1},
                         const_cast<int64_t*>(array.shape_ptr()),
                         const_cast<int64_t*>(array.stride_ptr()),
                         0});
}

Tensor borrow_slowly(nb::handle object, nb::handle exporter) {
  std::optional<Tensor> tensor = try_to_borrow(object, exporter);
  if (!tensor) refuse(object, "dtype");
  return *std::move(tensor);
}

/// Whether forward-mode differentiation is under way.
bool is_in_dual_level() {
  static PyObject* const level = PyUnicode_InternFromString("_current_level");
  static PyObject* const variables =
      PyModule_GetDict(nb::module_::import_("torch.autograd.forward_ad").release().ptr());
  PyObject* now = PyDict_GetItem(variables, level);
  return !now || PyLong_AsLong(now) >= 0;
}

/// The descriptor of an attribute of `torch.Tensor`. It is never freed.
PyObject* tensor_attribute(const char* name) {
  return nb::getattr(reinterpret_cast<PyObject*>(torch_tensor.get()), name).release().ptr();
}

/// Takes over the result of a call into Python.
bool is_true(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result).is(Py_True);
}

/// A view of a PyTorch tensor's memory as it is.
nb::object unconjugated(nb::handle object) {
  return object.attr("is_conj")().is(Py_True) ? object.attr("conj")() : nb::borrow(object);
}

Tensor borrow_torch(nb::handle object) {
  if (!torch_api()) return borrow_slowly(object, unconjugated(object).attr("detach")());

  DLTensor view{};
  if (torch_api()->view_object(object.ptr(), &view) != 0) {
    const nb::python_error cause;
    const std::string text = nb::str(cause.value()).c_str();
    fail<Unsupported>("a tensor is not a plain, strided one on the CPU: {}",
                      text.substr(0, text.find('\n')));
  }
  Tensor tensor = borrow(object, view);
  require<Unsupported>(tensor.data() || tensor.numel() == 0, "a tensor has no memory of its own");
  return tensor;
}

/// `as_strided`, where the dtypes of the two may be a complex one and that of its parts.
nb::object strided_view(nb::object base, const Tensor& whole, const Tensor& tensor) {
  const nb::handle torch = imported_module("torch");
  if (is_complex(whole.dtype())) base = torch.attr("view_as_real")(unconjugated(base));
  const Layout layout = stored_layout(tensor.dtype(), Layout::of(tensor));
  const int64_t offset = (static_cast<char*>(tensor.data()) - static_cast<char*>(whole.data())) /
                         size_of(real_dtype(tensor.dtype()));
  const nb::object view =
      base.attr("as_strided")(pin(layout.sizes), pin(layout.strides),
                              nb::cast<int64_t>(base.attr("storage_offset")()) + offset);
  if (!is_complex(tensor.dtype())) return view;
  const nb::object numbers = torch.attr("view_as_complex")(view);
  return tensor.provenance.is_conjugate ? numbers.attr("conj")() : numbers;
}

bool is_borrowed(const Tensor& tensor) { return tensor.owner().use_count() == 0; }

template <class Library>
nb::object to_ndarray(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> sizes(tensor.sizes().begin(), tensor.sizes().end());
  const DLDataType dtype = to_dlpack(tensor.dtype());
  return nb::ndarray<Library>(tensor.data(), sizes.size(), sizes.data(), owner,
                              tensor.strides().data(), {dtype.code, dtype.bits, 1},
                              nb::device::cpu::value)
      .cast();
}

nb::object to_torch(const Tensor& tensor) {
  // Code makes an empty tensor in order to let it grow, which only PyTorch's own memory can.
  if (contains(tensor.sizes(), 0)) {
    const nb::handle torch = imported_module("torch");
    const nb::object dtype = torch.attr(std::string(name_of(tensor.dtype())).c_str());
    return torch.attr("empty_strided")(tensor.sizes(), tensor.strides(), nb::arg("dtype") = dtype,
                                       nb::arg("device") = "cpu");
  }
  if (!torch_api()) return to_ndarray<nb::pytorch>(tensor);
  struct Holder {
    dlpack::ManagedTensor managed;
    std::shared_ptr<void> owner;
  };
  // PyTorch copies the sizes and strides before this returns.
  auto* holder = new Holder{
      {.version = {dlpack::kMajorVersion, 0},
       .deleter = [](dlpack::ManagedTensor* self) { delete static_cast<Holder*>(self->manager); },
       .tensor = {tensor.data(),
                  {kDLCPU, 0},
                  static_cast<int>(tensor.sizes().size()),
                  to_dlpack(tensor.dtype()),
                  const_cast<int64_t*>(tensor.sizes().data()),
                  const_cast<int64_t*>(tensor.strides().data()),
                  0}},
      tensor.owner()};
  holder->managed.manager = holder;
  void* object = nullptr;
  if (torch_api()->managed_to_object(&holder->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace

nb::handle imported_module(const char* name) {
  return PyDict_GetItemString(PyImport_GetModuleDict(), name);
}

std::shared_ptr<void> foreign_owner(nb::handle object) {
  return {object.inc_ref().ptr(), [](void* held) {
            const WithGil gil;
            Py_DECREF(static_cast<PyObject*>(held));
          }};
}

bool Exchange::is_tensor(nb::handle object) {
  return torch_tensor.has_instance(object) || numpy_array.has_instance(object);
}

bool Exchange::is_subclass(nb::handle object) {
  const PyTypeObject* type = Py_TYPE(object.ptr());
  return type != torch_tensor.get() && torch_tensor.has_instance(object) &&
         type != torch_parameter.get();
}

Tensor Exchange::import_torch(nb::handle object) {
  // Looking these up for each tensor would be a twentieth of a small call.
  static PyObject* const requires_grad = tensor_attribute("requires_grad");
  static PyObject* const is_neg = tensor_attribute("is_neg");
  has_torch_tensors_ = true;
  wants_gradients |=
      is_true(Py_TYPE(requires_grad)->tp_descr_get(requires_grad, object.ptr(), nullptr));
  if (is_true(PyObject_CallOneArg(is_neg, object.ptr()))) {
    object = copies_.emplace_back(object.attr("resolve_neg")());
    unwritable_.push_back(object.ptr());
  }
  Tensor tensor = borrow_torch(object);
  if (is_complex(tensor.dtype()))
    tensor.provenance.is_conjugate = object.attr("is_conj")().is(Py_True);
  return tensor;
}

Tensor Exchange::import_array(nb::handle object) {
  has_arrays = true;
  const bool is_plain = nb::cast<bool>(object.attr("flags").attr("aligned")) &&
                        nb::cast<bool>(object.attr("dtype").attr("isnative"));
  // A field of a record may have strides that are no whole elements, and is then not exported.
  if (std::optional<Tensor> tensor = is_plain ? try_to_borrow(object, object) : std::nullopt) {
    if (!nb::cast<bool>(object.attr("flags").attr("writeable")))
      unwritable_.push_back(object.ptr());
    if (all_of(tensor->strides(), [](int64_t stride) { return stride >= 0; }))
      return *std::move(tensor);
  }
  object = copies_.emplace_back(
      object.attr("astype")(object.attr("dtype").attr("newbyteorder")("="), "C"));
  unwritable_.push_back(object.ptr());
  return borrow_slowly(object, object);
}

Tensor Exchange::import_tensor(nb::handle object) {
  const bool is_torch = torch_tensor.has_instance(object);
  if (library_ == Library::kUnknown) library_ = is_torch ? Library::kTorch : Library::kNumpy;
  Tensor tensor = is_torch ? import_torch(object) : import_array(object);
  if (reads_storage && is_torch) {
    // It may have been copied.
    const nb::handle source = static_cast<PyObject*>(tensor.owner().get());
    tensor.provenance.storage_offset = nb::cast<int64_t>(source.attr("storage_offset")());
    tensor.provenance.storage_size =
        nb::cast<int64_t>(source.attr("untyped_storage")().attr("nbytes")()) /
        size_of(tensor.dtype());
  }
  return tensor;
}

Datum Exchange::import(nb::handle object, int depth) {
  require(depth < kMaxNesting, "an argument is nested more than {} deep", kMaxNesting);
  if (is_tensor(object)) {
    try {
      return import_tensor(object);
    } catch (const Unsupported&) {
      if (!takes_foreign || !torch_tensor.has_instance(object)) throw;
      if (!takes_any_device && !nb::cast<bool>(object.attr("is_cpu"))) throw;
      return Opaque{foreign_owner(object)};
    }
  }
  if (object.is_none()) return {};
  if (PyBool_Check(object.ptr())) return object.is(Py_True);
  if (PyFloat_Check(object.ptr())) return PyFloat_AsDouble(object.ptr());
  if (PyComplex_Check(object.ptr()))
    return Complex(PyComplex_RealAsDouble(object.ptr()), PyComplex_ImagAsDouble(object.ptr()));
  if (PyUnicode_Check(object.ptr())) return nb::cast<std::string>(object);
  if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    require(overflow == 0, "an int does not fit in 64 bits");
    return value;
  }
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    // A copy, since another thread may change a list while the call runs.
    std::vector<Datum> items;
    for (const nb::handle item : nb::object(copies_.emplace_back(nb::tuple(object))))
      items.push_back(import(item, depth + 1));
    return PyList_Check(object.ptr()) ? Datum(List{std::move(items)})
                                      : Datum(Tuple{std::move(items)});
  }
  if (PyDict_Check(object.ptr()))
    return Dict{import(nb::list(object.attr("items")()), depth).as<List>().items};
  if (nb::isinstance<Weight>(object)) return nb::cast<const Weight&>(object).tensor;
  if (nb::isinstance<Boxed>(object)) return Opaque{foreign_owner(nb::cast<Boxed&>(object).object)};
  if (numpy_scalar.has_instance(object)) return import(object.attr("item")(), depth + 1);
  if (torch_device.has_instance(object)) return Device{nb::str(object).c_str()};
  for (const DTypeInfo& entry : kDTypes) {
    if (torch_dtype.has_instance(object) &&
        nb::str(object).c_str() == fmt::format("torch.{}", name_of(entry.dtype)))
      return entry.aten_code;
  }
  fail("a graph cannot take a value of type {}", nb::inst_name(object).c_str());
}

std::vector<Datum> Exchange::import_all(const nb::tuple& objects) {
  std::vector<Datum> values;
  values.reserve(objects.size());
  for (const nb::handle object : objects) values.push_back(import(object));
  return values;
}

nb::object Exchange::export_new(const Tensor& tensor) const {
  if (library_ == Library::kTorch || (library_ == Library::kUnknown && torch_tensor.get()))
    return tensor.provenance.is_conjugate ? to_torch(tensor).attr("conj")() : to_torch(tensor);
  require<Unsupported>(tensor.dtype() != DType::kBFloat16,
                       "NumPy has no bfloat16; pass PyTorch tensors");
  return to_ndarray<nb::numpy>(tensor.provenance.is_conjugate ? tensor.contiguous() : tensor);
}

nb::object Exchange::view_of(nb::handle base, const Tensor& tensor) {
  const Tensor whole = import_tensor(base);
  if (whole.data() == tensor.data() && whole.sizes() == tensor.sizes() &&
      whole.strides() == tensor.strides() && whole.dtype() == tensor.dtype() &&
      whole.provenance.is_conjugate == tensor.provenance.is_conjugate &&
      !(is_borrowed(tensor) && tensor.provenance.object != 0)) {
    return nb::borrow(base);
  }
  if (!torch_tensor.has_instance(base)) {
    if (tensor.provenance.is_conjugate) return export_new(tensor);
    const auto release = [held = base.inc_ref()](void*) {
      const WithGil gil;
      held.dec_ref();
    };
    nb::object view =
        to_ndarray<nb::numpy>({tensor.dtype(), tensor.sizes(), tensor.strides(), tensor.data(),
                               std::shared_ptr<void>(tensor.data(), release)});
    if (!nb::cast<bool>(base.attr("flags").attr("writeable"))) view.attr("setflags")(false);
    return view;
  }
  return strided_view(nb::borrow(base), whole, tensor);
}

std::vector<Datum> Exchange::import_held(nb::handle objects) {
  const bool before[] = {wants_gradients, takes_foreign, takes_any_device};
  takes_foreign = takes_any_device = true;
  std::vector<Datum> values = import_all(nb::borrow<nb::tuple>(objects));
  std::tie(wants_gradients, takes_foreign, takes_any_device) =
      std::tie(before[0], before[1], before[2]);
  return values;
}

void Exchange::require_writable(const Tensor& argument) const {
  require(!contains(unwritable_, argument.owner().get()),
          "the program may write to its argument {}, which is read-only or had to be copied",
          argument.str());
}

void Exchange::apply_change(const Tensor& argument, const Tensor& now) {
  const nb::handle object = static_cast<PyObject*>(argument.owner().get());
  const bool is_reshaped = now.sizes() != argument.sizes() || now.strides() != argument.strides();
  if (!torch_tensor.has_instance(object)) {
    require<Unsupported>(!is_reshaped, "a NumPy array cannot be reshaped in place");
    return;
  }
  changed_.push_back(object);
  if (is_reshaped) object.attr("as_strided_")(now.sizes(), now.strides());
  static const nb::handle increment_version =
      nb::object(nb::module_::import_("fuseline._torch_private").attr("increment_version"))
          .release();
  increment_version(nb::make_tuple(object));
}

bool Exchange::may_drop_derivatives() const {
  if (has_torch_tensors_ && is_in_dual_level()) return true;
  return wants_gradients && imported_module("torch").attr("is_grad_enabled")().is(Py_True);
}

nb::object Exchange::guard_derivatives(nb::object result, nb::handle arguments) const {
  if (!may_drop_derivatives()) return result;
  const nb::object guard = nb::module_::import_("fuseline._program.derivatives").attr("guard");
  return guard(result, arguments, changed_);
}

void Exchange::count_views(const Datum& output) {
  if (output.items()) {
    for (const Datum& item : *output.items()) count_views(item);
  }
  if (!output.is<Tensor>()) return;
  const auto& tensor = output.as<Tensor>();
  if (is_borrowed(tensor)) return;
  const char* block = static_cast<char*>(tensor.owner().get());
  Shared& shared = shared_[block];
  ++shared.views;
  shared.bytes = std::max(shared.bytes, static_cast<char*>(tensor.data()) - block +
                                            tensor.span() * size_of(tensor.dtype()));
}

nb::object Exchange::export_tensor(const Tensor& tensor) {
  if (is_borrowed(tensor)) return view_of(static_cast<PyObject*>(tensor.owner().get()), tensor);
  const auto found = shared_.find(tensor.owner().get());
  const bool is_alone = found == shared_.end() || found->second.views == 1;
  if (tensor.numel() == 0 || (is_alone && tensor.provenance.storage_offset == 0))
    return export_new(tensor);
  if (is_alone) return view_of(export_new(tensor.storage()), tensor);
  Shared& shared = found->second;
  if (!shared.base) {
    const DType dtype = real_dtype(tensor.dtype());
    shared.base = export_new(
        {dtype, {shared.bytes / size_of(dtype)}, {1}, tensor.owner().get(), tensor.owner()});
  }
  return view_of(shared.base, tensor);
}

nb::object Exchange::export_value(const Datum& output) {
  if (output.is<Tensor>()) return export_tensor(output.as<Tensor>());
  if (output.is<bool>()) return nb::bool_(output.as<bool>());
  if (output.is<int64_t>()) return nb::int_(output.as<int64_t>());
  if (output.is<double>()) return nb::float_(output.as<double>());
  if (output.is<Complex>())
    return nb::steal(
        PyComplex_FromDoubles(output.as<Complex>().real(), output.as<Complex>().imag()));
  if (output.is<std::string>()) return nb::cast(output.as<std::string>());
  if (output.is<Device>()) return nb::cast(output.as<Device>().name);
  if (output.is<Opaque>())
    return nb::borrow(static_cast<PyObject*>(output.as<Opaque>().object.get()));
  if (output.is<None>()) return nb::none();
  nb::list items;
  for (const Datum& item : *output.items()) items.append(export_value(item));
  if (output.is<Dict>()) return nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(items);
  return output.is<List>() ? nb::object(items) : nb::tuple(items);
}

nb::tuple Exchange::export_all(const std::vector<Datum>& outputs) {
  for (const Datum& output : outputs) count_views(output);
  nb::list items;
  for (const Datum& output : outputs) items.append(export_value(output));
  return nb::tuple(items);
}

nb::object Exchange::export_outputs(const std::vector<Datum>& outputs) {
  if (outputs.size() != 1) return outputs.empty() ? nb::none() : nb::object(export_all(outputs));
  if (outputs[0].items()) count_views(outputs[0]);
  return export_value(outputs[0]);
}

}  // namespace fuseline::python
