#pragma once

// How each of ONNX's operators is written in ATen's. The folder `operators/` has them by family.

#include "formats/onnx/operation.h"

namespace fuseline::onnx {

/// The operator sets whose meanings the translations have been checked against.
inline constexpr int64_t kOldestVersion = 7;
inline constexpr int64_t kNewestVersion = 29;

class Translations {
 public:
  /// Several results come as a list.
  using Body = std::function<Term(Operation&)>;

  enum Traits : uint8_t {
    kPlain = 0,
    kKeepsType = 1,  ///< The first result has the dtype and the rank of the first input.
    kWidens = 2,     ///< It takes several steps, so 16-bit floats are computed in float32.
  };

  /// Declares the operators with the space-separated `names`.
  void add(std::string_view names, const Body& body, int traits = kPlain);

  static bool has(std::string_view name);
  static Terms translate(std::string_view name, Operation& operation);

 private:
  struct Entry {
    Body body;
    int traits;
  };

  static const Translations& all();

  std::map<std::string, Entry, std::less<>> entries_;
};

void add_activations(Translations& table);
void add_arithmetic(Translations& table);
void add_attention(Translations& table);
void add_constants(Translations& table);
void add_control_flow(Translations& table);
void add_convolutions(Translations& table);
void add_indexing(Translations& table);
void add_layers(Translations& table);
void add_vector_norms(Translations& table);
void add_pools(Translations& table);
void add_quantization(Translations& table);
void add_recurrent(Translations& table);
void add_reductions(Translations& table);
void add_resize(Translations& table);
void add_sequences(Translations& table);
void add_shapes(Translations& table);
void add_slices(Translations& table);

}  // namespace fuseline::onnx
