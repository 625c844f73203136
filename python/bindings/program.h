#pragma once

#include <optional>
#include <vector>

#include "exchange.h"
#include "gil.h"

namespace fuseline::python {

/// Lets `call` run a program without the GIL, and repeats on Python's objects what it does to their
/// layouts and versions. `call` takes a `ChangeListener`.
template <class Call>
auto with_changes(Exchange& exchange, Call call) {
  std::vector<std::pair<Tensor, Tensor>> changes;
  auto outputs = [&] {
    const WithoutGil released;
    return call([&](const Tensor& argument, const Tensor& now) {
      exchange.require_writable(argument);
      changes.emplace_back(argument, now);
    });
  }();
  for (const auto& [argument, now] : changes) exchange.apply_change(argument, now);
  return outputs;
}

inline std::vector<Datum> run(const Program& program, const std::vector<Datum>& arguments,
                              Exchange& exchange) {
  return with_changes(exchange,
                      [&](const ChangeListener& listener) { return program(arguments, listener); });
}

}  // namespace fuseline::python
