#pragma once

#include <fmt/core.h>

#include <exception>
#include <string>
#include <utility>

namespace fuseline {

/// The base of every error that Fuseline throws.
class Error : public std::exception {
 public:
  explicit Error(std::string message) : message_(std::move(message)) {}

  const char* what() const noexcept override { return message_.c_str(); }

  /// Surrounds the message with what an outer caller knows, before the error is thrown again.
  void add_context(const std::string& before, const std::string& after = "") {
    message_ = before + message_ + after;
  }

 private:
  std::string message_;
};

/// The program, a file or the arguments are wrong.
class InvalidProgram : public Error {
 public:
  using Error::Error;
};

/// The program may be right, but Fuseline lacks something that it needs.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// A call failed on its data, as with an index out of range.
class ExecutionError : public Error {
 public:
  using Error::Error;
};

/// A bug in Fuseline.
class InternalError : public Error {
 public:
  using Error::Error;
};

/// Throws an error of type `E` with a formatted message.
template <class E = InvalidProgram, class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw E(fmt::format(format, std::forward<Values>(values)...));
}

/// Throws as `fail` does unless `condition` holds.
template <class E = InvalidProgram, class... Values>
void require(bool condition, fmt::format_string<Values...> format, Values&&... values) {
  if (!condition) fail<E>(format, std::forward<Values>(values)...);
}

}  // namespace fuseline
