#pragma once

#include <map>
#include <vector>

#include "bindings.h"
#include "fuseline/executor/program.h"

namespace fuseline::python {

/// A copy of a tensor that belongs to Fuseline.
struct Weight {
  Tensor tensor;
};

/// Any object of Python's, to be passed to the fallback as an opaque value.
struct Boxed {
  nb::object object;
};

/// Moves the values of one call between Python and the core, without copying tensors. It must be
/// used and destroyed with the GIL held, and outlive the tensors that it imports.
class Exchange {
 public:
  /// Whether `object` is a PyTorch tensor or a NumPy array.
  static bool is_tensor(nb::handle object);

  /// Whether `object` is a PyTorch tensor of a class other than `Tensor` and `Parameter`.
  static bool is_subclass(nb::handle object);

  Tensor import_tensor(nb::handle object);
  Datum import(nb::handle object, int depth = 0);
  std::vector<Datum> import_all(const nb::tuple& objects);

  /// A tuple of what a capture holds besides the arguments. Gradients need not reach those.
  std::vector<Datum> import_held(nb::handle objects);

  /// The outputs, as the same kind of tensor as the first that was imported. One that views an
  /// import is a view of that object, and those that share memory share their storage.
  nb::tuple export_all(const std::vector<Datum>& outputs);

  /// A graph's outputs as Python has them: one as itself, several as a tuple, none as None.
  nb::object export_outputs(const std::vector<Datum>& outputs);

  /// Refuses an import that is read-only, or that had to be copied. It does not need the GIL.
  void require_writable(const Tensor& argument) const;

  /// Tells PyTorch that an imported tensor was written, and gives it the layout of `now`.
  void apply_change(const Tensor& argument, const Tensor& now);

  /// `result` of a call with these arguments, made so that no derivative is dropped unnoticed.
  nb::object guard_derivatives(nb::object result, nb::handle arguments) const;
  bool may_drop_derivatives() const;

  /// Whether a tensor of PyTorch's that the core cannot use is imported as an opaque value.
  bool takes_foreign = false;
  bool takes_any_device = false;  ///< Otherwise it must be on the CPU.

  /// Whether an imported tensor is asked where it lies in its storage, which takes some time.
  bool reads_storage = false;

  /// Whether an imported tensor asks for gradients.
  bool wants_gradients = false;

  /// Whether an imported tensor is one of NumPy's.
  bool has_arrays = false;

 private:
  enum class Library : uint8_t { kUnknown, kTorch, kNumpy };

  /// A block of memory that several outputs view.
  struct Shared {
    int64_t bytes = 0;
    int views = 0;
    nb::object base;
  };

  Tensor import_torch(nb::handle object);
  Tensor import_array(nb::handle object);
  void count_views(const Datum& output);
  nb::object export_value(const Datum& output);
  nb::object export_tensor(const Tensor& tensor);
  nb::object export_new(const Tensor& tensor) const;
  nb::object view_of(nb::handle base, const Tensor& tensor);

  Library library_ = Library::kUnknown;
  bool has_torch_tensors_ = false;
  std::vector<nb::object> copies_;
  std::vector<nb::handle> changed_;
  std::vector<const void*> unwritable_;
  std::map<const void*, Shared> shared_;
};

/// Keeps `object` alive, and may be let go without the GIL.
std::shared_ptr<void> foreign_owner(nb::handle object);

/// Null for None.
std::shared_ptr<Fallback> as_fallback(nb::object object);

/// The module `name`, if the process has imported it.
nb::handle imported_module(const char* name);

}  // namespace fuseline::python
