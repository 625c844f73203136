#include "fuseline/minify/minify.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "inspect/observe.h"
#include "minify/edits.h"

namespace fuseline::minify {
namespace {

struct Edit {
  std::string_view activity;
  void (*run)(Search&);
};

// Those that remove the most for a test come first.
constexpr Edit kGraphEdits[] = {
    {"cutting the suffix", cut_suffix},
    {"dropping outputs and dead code", drop_parts},
    {"opening blocks", open_blocks},
    {"turning values into inputs", cut_operators},
    {"returning one value", return_one_value},
    {"bypassing operators", bypass_operators},
    {"turning weights into inputs", cut_weights},
};
constexpr Edit kDataEdits[] = {
    {"clearing indices", clear_indices},
    {"shrinking sizes", shrink_sizes},
    {"simplifying values", simplify_values},
    {"closing sizes", fix_dynamic_sizes},
};

/// Returns whether any of `edits` made the case smaller.
template <class Edits>
bool run_edits(Search& search, const Edits& edits) {
  const size_t before = search.improvements();
  for (const Edit& edit : edits) {
    search.activity = edit.activity;
    edit.run(search);
  }
  return search.improvements() > before;
}

}  // namespace

Test each_case(std::function<Verdict(Case&)> fails) {
  return [fails = std::move(fails)](const std::vector<const Case*>& cases) {
    return mapped(cases, [&](const Case* example) -> Verdict {
      Case copy{example->graph.clone(), copy_arguments(example->inputs)};
      try {
        return fails(copy);
      } catch (const Error& error) {
        return fmt::format("error: {}", error.what());
      }
    });
  };
}

Result reduce(const Case& original, const Test& test, const Settings& settings) {
  InterpreterHost interpreter;
  Search search(original, test, settings, settings.host ? *settings.host : interpreter);
  search.activity = "bisecting";
  find_window(search);
  for (bool changed = true; changed;) {
    changed = run_edits(search, kGraphEdits);
    if (settings.shrinks) changed |= run_edits(search, kDataEdits);
  }
  return search.finish();
}

}  // namespace fuseline::minify
