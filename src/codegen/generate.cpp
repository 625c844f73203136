#include "codegen/generate.h"

#include <fmt/core.h>
#include <llvm/IR/DiagnosticInfo.h>

#include <atomic>
#include <map>
#include <numeric>
#include <utility>

#include "codegen/emit.h"
#include "codegen/kernel_cache.h"
#include "codegen/translation.h"
#include "runtime/runtime.h"
#include "support/fork.h"
#include "support/interrupt.h"

namespace fuseline::codegen {
namespace {

/// Runs `job` on each of `[0, count)`, starting them in that order. Throws the error of the first
/// that fails.
void run_in_order(size_t count, int threads, const std::function<void(size_t)>& job) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      try {
        throw_if_interrupted();
        const ForkGuard guard;
        job(index);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  void* const argument = &work;
  runtime::parallel_for([](void* const* arguments, int64_t, int64_t,
                           void*) { (*static_cast<decltype(work)*>(*arguments))(); },
                        &argument, static_cast<int64_t>(count), 1, threads);

  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

/// The key is made from what LLVM is given, so nothing that shapes the code can be left out of it.
std::string object_of(TranslationUnit& unit, const Machine& machine, const KernelCache& cache) {
  const std::string key = KernelCache::key_of({machine.cpu, machine.features, unit.bitcode()});
  if (std::optional<std::string> found = cache.find(key)) return *std::move(found);
  std::string object = unit.translate(Format::kObject);
  cache.store(key, object);
  return object;
}

void emit_whole(Builder& builder, const backend::Plan& plan, const Shape& symbols) {
  for (size_t index = 0; index < plan.kernels.size(); ++index)
    emit_callable(builder, plan.kernels[index], plan.with_runtime_symbols(symbols),
                  kernel_name(index));
  emit_entry(builder, plan, symbols);
}

/// LLVM tells the size of a function's frame as a warning that it is too large.
struct FrameListener : llvm::DiagnosticHandler {
  explicit FrameListener(std::map<std::string, int64_t>& bytes) : bytes(bytes) {}

  bool handleDiagnostics(const llvm::DiagnosticInfo& info) override {
    const auto* frame = llvm::dyn_cast<llvm::DiagnosticInfoStackSize>(&info);
    if (!frame) return false;
    llvm::StringRef name = frame->getFunction().getName();
    name.consume_back(kBodySuffix);
    bytes[name.str()] += static_cast<int64_t>(frame->getStackSize());
    return true;
  }

  std::map<std::string, int64_t>& bytes;  ///< A task's include those of its kernel.
};

Code generate_text(const backend::Plan& plan, const Machine& machine, const Output& output) {
  const ForkGuard guard;
  TranslationUnit unit(machine);
  emit_whole(unit.builder(), plan, output.symbols);
  return {{unit.translate(output.format)}};
}

Code generate_object(const backend::Plan& plan, const Machine& machine, const Output& output) {
  const ForkGuard guard;
  TranslationUnit unit(machine);
  emit_whole(unit.builder(), plan, output.symbols);
  llvm::Module& module = unit.builder().module;
  llvm::Function* entry = module.getFunction(kEntryName);
  entry->setName(output.entry_name);
  entry->setVisibility(llvm::GlobalValue::HiddenVisibility);

  std::map<std::string, int64_t> frames;
  for (llvm::Function& function : module) {
    if (!function.isDeclaration()) function.addFnAttr("warn-stack-size", "0");
  }
  module.getContext().setDiagnosticHandler(std::make_unique<FrameListener>(frames));
  std::string bytes = unit.translate(Format::kObject);

  const int64_t own = std::exchange(frames[output.entry_name], 0);
  int64_t deepest = 0;
  for (const auto& [name, frame] : frames) deepest = std::max(deepest, frame);
  return {{std::move(bytes)}, own + deepest};
}

/// Every kernel has the name `kKernelName` in its own file. The entry point knows them by
/// `kernel_name`.
Code generate_separately(const backend::Plan& plan, const Machine& machine, const Shape& symbols) {
  const KernelCache cache = [] {
    const ForkGuard guard;
    return KernelCache();
  }();
  const size_t entry = plan.kernels.size();

  // The largest go first, so that the threads end together.
  std::vector<size_t> order(entry + 1);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t index) {
    return index == entry ? plan.steps.size() : plan.kernels[index].body.size();
  });

  std::vector<std::string> objects(order.size());
  const Shape all_symbols = plan.with_runtime_symbols(symbols);
  run_in_order(order.size(), machine.target.cores, [&](size_t turn) {
    const size_t index = order[turn];
    TranslationUnit unit(machine);
    if (index == entry) {
      emit_entry(unit.builder(), plan, symbols);
    } else {
      emit_callable(unit.builder(), plan.kernels[index], all_symbols, kKernelName)
          ->setLinkage(llvm::Function::ExternalLinkage);
    }
    objects[index] = object_of(unit, machine, cache);
  });
  return {std::move(objects)};
}

}  // namespace

std::string Code::str() const {
  std::string text;
  for (size_t index = 0; index < files.size(); ++index) {
    const std::string name = index + 1 < files.size() ? kernel_name(index) : "entry point";
    text += fmt::format("{}: {} bytes\n", name, files[index].size());
  }
  return text;
}

Code generate(const backend::Plan& plan, const Machine& machine, const Output& output) {
  switch (output.format) {
    case Format::kObjectPerKernel: return generate_separately(plan, machine, output.symbols);
    case Format::kObject: return generate_object(plan, machine, output);
    default: return generate_text(plan, machine, output);
  }
}

std::string generate_reporting_entry(const backend::Plan& plan, const Shape& symbols,
                                     const Machine& machine) {
  const ForkGuard guard;
  TranslationUnit unit(machine);
  emit_entry(unit.builder(), plan, symbols, /*reports_steps=*/true);
  return unit.translate(Format::kObject);
}

}  // namespace fuseline::codegen
