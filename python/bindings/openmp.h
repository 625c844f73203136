#pragma once

namespace fuseline::python {

/// While it lives, and if it `applies`, this thread's kernels run on PyTorch's OpenMP threads.
/// Those spin for milliseconds after each of PyTorch's operators, so a second pool would lose a
/// core to each of them. It does nothing if PyTorch was built without OpenMP, or after a `fork`.
class OnPyTorchThreads {
 public:
  explicit OnPyTorchThreads(bool applies);
  OnPyTorchThreads(const OnPyTorchThreads&) = delete;
  OnPyTorchThreads& operator=(const OnPyTorchThreads&) = delete;
  ~OnPyTorchThreads();

 private:
  bool before_;
};

}  // namespace fuseline::python
