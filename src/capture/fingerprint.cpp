#include "capture/fingerprint.h"

#include <bit>

#include "support/hash.h"
#include "tensor/guards.h"

namespace fuseline {

void Fingerprint::add_text(std::string_view text) {
  state.hash = hash_combine(state.hash, std::hash<std::string_view>()(text));
}

void Fingerprint::add_size(const IntExpr& size) {
  state.hash = hash_combine(state.hash, depends_on_run(size) ? -1 : hinted_value(size));
}

void Fingerprint::add(const Arg& value) {
  add_size(static_cast<int64_t>(value.kind()));
  if (value.is_sequence()) {
    for (const Arg& item : value.items()) add(item);
    add_size(std::ssize(value.items()));
  } else if (value.is<Sym>()) {
    const auto [place, is_new] = numbers_.try_emplace(&value.tensor().storage(), state.storages);
    state.storages += is_new;
    add_size(static_cast<int64_t>(place->second));
    const Layout& layout = value.tensor().layout();
    add_size(layout.offset);
    if (value.tensor().is_conjugate()) add_text("conjugate");
    for (int64_t dim = 0; dim < layout.rank(); ++dim) {
      add_size(layout.sizes[dim]);
      if (hinted_value(layout.sizes[dim]) > 1) add_size(layout.strides[dim]);
    }
  } else if (value.is<IntExpr>() || value.is<bool>()) {
    add_size(value.integer());
  } else if (value.is<Real>()) {
    add_size(std::bit_cast<int64_t>(value.real().value));
  } else if (value.is<Complex>()) {
    add_text(value.str());
  } else if (value.is<std::string>()) {
    add_text(value.text());
  }
}

void Fingerprint::add_elements(const Tensor& literal) {
  add_text(std::string_view(static_cast<const char*>(literal.data()),
                            literal.span() * size_of(literal.dtype())));
}

}  // namespace fuseline
