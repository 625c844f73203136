#pragma once

#include <functional>

namespace fuseline {

/// Runs `work`, which may recurse as deeply as the compiler does. If this thread's stack is small,
/// it waits while another thread does the work. Exceptions reach the caller either way.
void with_large_stack(const std::function<void()>& work);

}  // namespace fuseline
