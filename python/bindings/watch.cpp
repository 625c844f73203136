// Tells a recording which Python code runs, and which functions of C that calls. It is this
// thread's profile function for the time of a call, so other threads notice nothing.

#include "watch.h"

#include <string_view>
#include <unordered_map>
#include <vector>

#include "bindings.h"
#include "redirect.h"

namespace fuseline::python {
namespace {

/// Whose code a frame runs. `fuseline._capture.frames.Owner` has the same numbers.
enum class Owner : uint8_t {
  kUser,       ///< Its calls of C functions are reported.
  kLibrary,    ///< They are if its caller's are.
  kMachinery,  ///< They are not.
  kUnrelated,  ///< Nothing is reported until it returns, as for an import.
  kReplaced,   ///< As the user's, and each of its calls and returns is reported too.
};

bool is_named(PyObject* function, std::string_view name) {
  return PyCFunction_Check(function) &&
         reinterpret_cast<PyCFunctionObject*>(function)->m_ml->ml_name == name;
}

/// Switches the thread's profile function on or off, for as long as it lives. Python runs at full
/// speed only while that is off. Before 3.11 it cannot be switched, and stays as it is.
class Profiling {
 public:
  explicit Profiling(bool is_on) { set_pauses(is_on ? 0 : pauses_ + 1); }
  Profiling(const Profiling&) = delete;
  Profiling& operator=(const Profiling&) = delete;
  ~Profiling() { set_pauses(pauses_); }

 private:
  void set_pauses([[maybe_unused]] int count) const {
#if PY_VERSION_HEX >= 0x030B0000
    while (thread_->tracing < count) PyThreadState_EnterTracing(thread_);
    while (thread_->tracing > count) PyThreadState_LeaveTracing(thread_);
#endif
  }

  PyThreadState* thread_ = PyThreadState_Get();
  int pauses_ = thread_->tracing;
};

class Watch;
constinit thread_local Watch* present = nullptr;

class Watch {
 public:
  /// `on_code` takes a frame, once for each code object, and returns its owner. `on_builtin` takes
  /// a function of C, and returns whether it wants to hear of later calls of it too. Calls of the
  /// keys of `replacements` go to their values. `on_replaced` takes a frame that starts, and may
  /// change its variables. It returns None, or a function that is then given the frame's result.
  Watch(nb::object on_code, nb::object on_builtin, nb::object on_replaced, nb::dict replacements)
      : on_code_(std::move(on_code)),
        on_builtin_(std::move(on_builtin)),
        on_replaced_(std::move(on_replaced)),
        replacements_(std::move(replacements)),
        outer_(std::exchange(present, this)),
        outer_function_(PyThreadState_Get()->c_profilefunc),
        outer_object_(nb::borrow(PyThreadState_Get()->c_profileobj)) {
    PyEval_SetProfile(on_event, nullptr);
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() {
    present = outer_;
    PyEval_SetProfile(outer_function_, outer_object_.ptr());
  }

 private:
  static int on_event(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
    try {
      if (present) present->note(frame, event, argument);
      return 0;
    } catch (nb::python_error& error) {
      error.restore();
      return -1;
    }
  }

  void note(PyFrameObject* frame, int event, PyObject* argument) {
    const Owner caller = owners_.empty() ? Owner::kUser : owners_.back();
    if (event == PyTrace_CALL) {
      const Owner owner = caller == Owner::kUnrelated ? caller : owner_of(frame);
      owners_.push_back(owner == Owner::kLibrary    ? caller
                        : owner == Owner::kReplaced ? Owner::kUser
                                                    : owner);
      if (owner == Owner::kReplaced) start_replaced(frame);
    } else if (event == PyTrace_RETURN && !owners_.empty()) {
      owners_.pop_back();
      if (frame == replaced_frame_) end_replaced(argument);
    } else if (event == PyTrace_C_RETURN && is_named(argument, "set_eval_frame")) {
      // `torch.compile` has just turned Dynamo on, as `torch.cond` does, and that is undone.
      const nb::handle set_eval_frame = argument;
      set_eval_frame(nb::none());
    } else if (event == PyTrace_C_CALL && caller == Owner::kUser && PyCFunction_Check(argument)) {
      const PyMethodDef* method = reinterpret_cast<PyCFunctionObject*>(argument)->m_ml;
      if (is_wanted_.try_emplace(method, true).first->second) {
        const bool is_wanted = nb::cast<bool>(on_builtin_(nb::handle(argument)));
        is_wanted_[method] = is_wanted;
      }
      if (PyObject* replacement = PyDict_GetItem(replacements_.ptr(), argument))
        redirect_next_call(reinterpret_cast<PyCFunctionObject*>(argument), replacement);
    }
  }

  void start_replaced(PyFrameObject* frame) {
    on_return_ = on_replaced_(nb::handle(reinterpret_cast<PyObject*>(frame)));
    if (on_return_.is_none()) return;
    replaced_frame_ = frame;
#if PY_VERSION_HEX < 0x030D0000
    PyFrame_LocalsToFast(frame, 0);
#endif
  }

  /// There is no `result` if the frame raises.
  void end_replaced(PyObject* result) {
    replaced_frame_ = nullptr;
    const nb::object on_return = std::move(on_return_);
    if (result) on_return(nb::handle(result));
  }

  Owner owner_of(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const auto found = seen_.find(code.ptr()); found != seen_.end())
      return found->second.second;
    const auto owner =
        static_cast<Owner>(nb::cast<int>(on_code_(nb::handle(reinterpret_cast<PyObject*>(frame)))));
    seen_.try_emplace(code.ptr(), code, owner);
    return owner;
  }

  nb::object on_code_;
  nb::object on_builtin_;
  nb::object on_replaced_;
  nb::dict replacements_;
  PyFrameObject* replaced_frame_ = nullptr;
  nb::object on_return_;
  Profiling profiling_{true};
  Watch* outer_;
  Py_tracefunc outer_function_;
  nb::object outer_object_;

  std::vector<Owner> owners_;  ///< Of the frames that have started since, and not yet ended.
  std::unordered_map<PyObject*, std::pair<nb::object, Owner>> seen_;
  std::unordered_map<const PyMethodDef*, bool> is_wanted_;
};

}  // namespace

bool is_watching() { return present != nullptr; }

void bind_watch(nb::module_& module) {
  module.def("call_unwatched", [](nb::handle function, const nb::args& args) {
    const Profiling profiling(false);
    return function(*args);
  });
  module.def("call_watched", [](nb::object on_code, nb::object on_builtin, nb::object on_replaced,
                                nb::dict replacements, nb::handle function, const nb::tuple& args,
                                const nb::dict& kwargs) {
    const Watch watch(std::move(on_code), std::move(on_builtin), std::move(on_replaced),
                      std::move(replacements));
    return function(*args, **kwargs);
  });
}

}  // namespace fuseline::python
