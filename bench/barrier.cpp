// Times the meeting between steps, on an idle machine and beside a thread that keeps a core busy.
//
// usage: barrier [THREADS]

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "runtime/runtime.h"

namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;
using fuseline::runtime::Context;

/// A step has one item for each thread, each a chain of this many multiplications.
struct Steps {
  int64_t multiplications;
  int64_t count;
};

void multiply(void* const* arguments, int64_t begin, int64_t end, void*) {
  const int64_t count = static_cast<const Steps*>(arguments[1])->multiplications * (end - begin);
  uint64_t value = 3;
  for (int64_t index = 0; index < count; ++index) {
    value *= value;
    __asm__ volatile("" : "+r"(value));
  }
}

int32_t run_steps(Context* context, void* const* given, const int64_t*) {
  void* const arguments[] = {context, given[0]};
  for (int64_t step = 0; step < static_cast<const Steps*>(given[0])->count; ++step)
    context->launch(multiply, arguments, context->threads, 1);
  return 0;
}

/// The microseconds that a step takes in each of many calls, in ascending order.
std::vector<double> time_steps(Steps steps, int threads) {
  std::vector<double> times;
  void* const arguments[] = {&steps};
  for (const auto end = Clock::now() + std::chrono::seconds(1); Clock::now() < end;) {
    Context context{.threads = threads};
    const auto start = Clock::now();
    fuseline::runtime::call(run_steps, &context, arguments, nullptr, true);
    times.push_back(Microseconds(Clock::now() - start).count() / static_cast<double>(steps.count));
  }
  std::ranges::sort(times);
  return times;
}

void report(std::string_view setting, const Steps& steps, int threads) {
  const std::vector<double> alone = time_steps(steps, 1);
  const std::vector<double> times = time_steps(steps, threads);
  fmt::print("| {} | {:.2f} | {:.2f} | {:.2f} | {:.2f} |\n", setting, alone[alone.size() / 2],
             times[times.size() / 2],
             std::reduce(times.begin(), times.end()) / static_cast<double>(times.size()),
             times[times.size() * 99 / 100]);
}

}  // namespace

int main(int count, char** words) {
  const int threads = count > 1 ? std::stoi(words[1]) : fuseline::runtime::default_thread_count();
  fmt::print("| µs a step, {} threads | One item alone | Median | Mean | 99th percentile |\n",
             threads);
  fmt::print("|---|--:|--:|--:|--:|\n");
  report("Idle machine", {2'000, 100}, threads);
  report("Idle machine", {100'000, 10}, threads);

  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
    }
  });
  report("Beside a busy thread", {2'000, 100}, threads);
  report("Beside a busy thread", {100'000, 10}, threads);
}
