#pragma once

namespace fuseline::python {

/// Whether Python code is being recorded on this thread.
bool is_watching();

}  // namespace fuseline::python
