// `torch.fft`, `stft` and `istft`. The transform itself is in `ops/fourier.h`.

#include <cmath>

#include "ops/compose.h"
#include "ops/fourier.h"

namespace fuseline::ops {
namespace {

using OptionalText = std::optional<std::string>;

/// In ATen's order: no scaling, division by the root of the length, and by the length.
enum class Scaling : uint8_t { kNone, kRoot, kLength };

Scaling scaling_of(const OptionalText& norm, int sign) {
  if (norm == "ortho") return Scaling::kRoot;
  require(!norm || norm == "forward" || norm == "backward", "there is no norm '{}'",
          norm.value_or(""));
  return (norm == "forward") == (sign < 0) ? Scaling::kLength : Scaling::kNone;
}

/// Eager puts the transformed dimensions innermost. Both they and the others keep the order that
/// they have in `x`, but a halved one comes last.
Layout spectrum_layout(const Sym& x, const Dims& dims, Spectrum kind, const Shape& sizes) {
  Dims order;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (!contains(dims, dim)) order.push_back(dim);
  }
  order = outermost_first(x, order);
  append(order,
         outermost_first(x, {dims.begin(), dims.end() - (kind == Spectrum::kWhole ? 0 : 1)}));
  if (kind != Spectrum::kWhole) order.push_back(dims.back());
  return Layout::dense(sizes, order);
}

/// `lengths` has that of the signal along each of `dims`. The last is the one that may be halved.
Sym transform_dims(Sym x, const Dims& dims, const Dims& lengths, Spectrum kind, int sign,
                   Scaling scaling) {
  if (!is_inexact(x.dtype())) x = x.to(x.tracer().default_float);
  require(!is_half(x.dtype()), "it is not defined for {}", name_of(x.dtype()));
  require(kind != Spectrum::kOfReal || !is_complex(x.dtype()), "it needs a real tensor");
  require(kind == Spectrum::kWhole || !dims.empty(), "it needs a dimension to transform");
  require<Unsupported>(!x.layout().is_empty() && x.rank() > 0,
                       "Fuseline lacks the transform of no elements");
  if (dims.empty()) return x.copy(complex_dtype(x.dtype()), preserved_layout(x.layout()));

  double points = 1;
  Sym padded_like = x;
  for (size_t index = 0; index < dims.size(); ++index) {
    require(lengths[index] > 0, "a signal cannot have {} points", lengths[index]);
    points *= static_cast<double>(lengths[index]);
    const bool is_halved = kind == Spectrum::kToReal && index + 1 == dims.size();
    const int64_t needed = is_halved ? lengths[index] / 2 + 1 : lengths[index];
    const int64_t given = pin(x.size(dims[index]));
    x = x.narrow(dims[index], 0, std::min(given, needed));
    if (given < needed) padded_like = x.view(Layout::row_major(x.sizes()));
  }
  const double scale =
      scaling == Scaling::kNone ? 1 : 1 / (scaling == Scaling::kRoot ? std::sqrt(points) : points);

  // The halved dimension is transformed while the signal is real.
  for (size_t step = 0; step < dims.size(); ++step) {
    const size_t index = kind == Spectrum::kToReal ? step : dims.size() - 1 - step;
    const Spectrum own = index + 1 == dims.size() ? kind : Spectrum::kWhole;
    x = fourier_transform(x, dims[index], {lengths[index], sign, own, step == 0 ? scale : 1});
  }
  Layout layout = spectrum_layout(padded_like, dims, kind, x.sizes());
  if (kind == Spectrum::kOfReal && sign > 0 && dims.size() > 1) {
    // Eager's `ihfftn` takes two steps.
    const Sym first = x.view(spectrum_layout(padded_like, {dims.back()}, kind, x.sizes()));
    layout = spectrum_layout(first, {dims.begin(), dims.end() - 1}, Spectrum::kWhole, x.sizes());
  }
  const bool fills_its_memory = x.layout().offset == 0 && x.memory().size(0) == layout.numel();
  return fills_its_memory && x.layout().dense_order() == layout.dense_order()
             ? x.view(layout)
             : x.copy(x.dtype(), layout);
}

Dims default_lengths(const Sym& x, const Dims& dims, Spectrum kind) {
  Dims lengths = mapped(dims, [&](int64_t dim) { return pin(x.size(dim)); });
  if (kind == Spectrum::kToReal && !dims.empty()) lengths.back() = 2 * (lengths.back() - 1);
  return lengths;
}

template <Spectrum kind, int sign>
Sym transform_several(const Sym& x, const std::optional<Dims>& given_lengths,
                      const std::optional<Dims>& given_dims, const OptionalText& norm) {
  Dims dims = given_dims.value_or(Dims());
  for (int64_t back = given_lengths ? std::ssize(*given_lengths) : x.rank();
       !given_dims && back > 0; --back)
    dims.push_back(-back);
  dims = wrap_dims(x, dims);
  Dims lengths = default_lengths(x, dims, kind);
  require(!given_lengths || given_lengths->size() == dims.size(),
          "it needs a length for each dimension");
  for (size_t index = 0; given_lengths && index < dims.size(); ++index) {
    if ((*given_lengths)[index] != -1) lengths[index] = (*given_lengths)[index];
  }
  return transform_dims(x, dims, lengths, kind, sign, scaling_of(norm, sign));
}

template <Spectrum kind, int sign>
Sym transform_one(const Sym& x, std::optional<int64_t> length, int64_t dim,
                  const OptionalText& norm) {
  const Dims dims{x.wrap(dim)};
  return transform_dims(x, dims, length ? Dims{*length} : default_lengths(x, dims, kind), kind,
                        sign, scaling_of(norm, sign));
}

template <Spectrum kind, int sign>
void add_transform(Table& table, std::string_view name) {
  table.add(
      for_each_name(
          name, "aten::fft_{0}(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"),
      transform_one<kind, sign>, kTakesAllDTypes);
  table.add(for_each_name(name,
                          "aten::fft_{0}2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], "
                          "str? norm=None) -> Tensor "
                          "aten::fft_{0}n(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? "
                          "norm=None) -> Tensor"),
            transform_several<kind, sign>, kTakesAllDTypes);
}

/// What the operators of `torch.fft` become in core ATen and under autograd.
Sym core_transform(const Sym& x, const Dims& given, int64_t scaling, Spectrum kind, int sign,
                   std::optional<int64_t> last = {}) {
  require(scaling >= 0 && scaling <= 2, "there is no normalization {}", scaling);
  const Dims dims = wrap_dims(x, given);
  Dims lengths = default_lengths(x, dims, kind);
  if (last && !dims.empty()) lengths.back() = *last;
  return transform_dims(x, dims, lengths, kind, sign, static_cast<Scaling>(scaling));
}

/// The frames of a short-time transform.
struct Frames {
  Frames(const Sym& x, int64_t length, std::optional<int64_t> given_hop,
         std::optional<int64_t> given_width, const std::optional<Sym>& given_window)
      : length(length),
        hop(given_hop.value_or(length / 4)),
        width(given_width.value_or(length)),
        window(given_window.value_or(real_part(x).like(1).expand({std::max<int64_t>(width, 0)}))) {
    require(is_inexact(x.dtype()), "it is not defined for {}", name_of(x.dtype()));
    require(hop > 0 && width > 0 && width <= length,
            "it needs hop_length > 0 and 0 < win_length <= n_fft");
    require(decide_equal(window.sizes(), {width}), "the window must have win_length elements");
    const int64_t before = (length - width) / 2;
    window = padded(window, 0, before, length - width - before, window.like(0));
  }

  /// The sum of `frames`, of `[batch, count, length]`, each a hop after the one before.
  Sym overlap_add(const Sym& frames) const {
    const int64_t reach = (length + hop - 1) / hop;
    const IntExpr count = frames.size(1);
    const Sym zero = frames.like(0);
    const Sym all =
        padded(padded(frames, 2, 0, reach * hop - length, zero), 1, reach - 1, reach - 1, zero)
            .contiguous();
    // Hop `t` of the signal has hop `reach - 1 - r` of padded frame `t + r`, for each `r`.
    const IntExpr frame = reach * hop;
    const Sym terms = all.view({{all.size(0), count + reach - 1, reach, hop},
                                {all.size(1) * frame, frame, frame - hop, 1},
                                all.layout().offset + frame - hop});
    return reduce(ScalarOp::kAdd, terms, {2})
        .reshape({all.size(0), (count + reach - 1) * hop})
        .narrow(1, 0, (count - 1) * hop + length);
  }

  int64_t length;
  int64_t hop;
  int64_t width;
  Sym window;  ///< With zeros on both sides, up to `length`.
};

Sym stft(const Sym& x, int64_t length, std::optional<int64_t> hop, std::optional<int64_t> width,
         const std::optional<Sym>& window, bool center, const std::string& pad_mode,
         bool normalized, std::optional<bool> onesided, std::optional<bool> returns_complex,
         std::optional<bool> aligns) {
  const Frames frames(x, length, hop, width, window);
  require<Unsupported>(!aligns.value_or(false), "Fuseline lacks align_to_window");
  require(x.rank() == 1 || x.rank() == 2, "it needs one or two dimensions");
  Sym signal = x.rank() == 1 ? x.unsqueeze(0) : x;
  if (center) signal = aten("pad", signal, Dims{length / 2, length / 2}, pad_mode);
  require(!decide_less(signal.size(1), length), "the signal is shorter than n_fft");

  const Sym windowed = aten("mul", aten("unfold", signal, 1, length, frames.hop), frames.window);
  const bool has_complex_input = is_complex(windowed.dtype());
  require(returns_complex || has_complex_input, "it needs return_complex for a real input");
  const Spectrum kind =
      onesided.value_or(!has_complex_input) ? Spectrum::kOfReal : Spectrum::kWhole;
  Sym result = transform_dims(windowed, {2}, {length}, kind, -1,
                              normalized ? Scaling::kRoot : Scaling::kNone)
                   .transpose(1, 2);
  if (x.rank() == 1) result = result.drop({0});
  return returns_complex.value_or(true) ? result : result.stored();
}

Sym istft(const Sym& x, int64_t length, std::optional<int64_t> hop, std::optional<int64_t> width,
          const std::optional<Sym>& window, bool center, bool normalized,
          std::optional<bool> given_onesided, const std::optional<IntExpr>& samples,
          bool returns_complex) {
  require(is_complex(x.dtype()) && (x.rank() == 2 || x.rank() == 3) && !x.layout().is_empty(),
          "it needs complex frames in two or three dimensions");
  const Frames frames(x, length, hop, width, window);
  const bool onesided = given_onesided ? *given_onesided : !decide_equal(x.size(-2), length);
  require(decide_equal(x.size(-2), onesided ? length / 2 + 1 : length),
          "the frequencies do not suit n_fft");
  require(frames.hop <= frames.width, "hop_length cannot be more than win_length");
  require(returns_complex ? !onesided : !is_complex(frames.window.dtype()),
          "a complex signal needs return_complex, and all frequencies");

  const Sym spectra = (x.rank() == 2 ? x.unsqueeze(0) : x).transpose(1, 2);
  const Sym pieces =
      transform_dims(spectra, {2}, {length}, returns_complex ? Spectrum::kWhole : Spectrum::kToReal,
                     1, normalized ? Scaling::kRoot : Scaling::kLength);
  const Sym sums = frames.overlap_add(aten("mul", pieces, frames.window));
  const Sym envelope =
      frames.overlap_add((frames.window * frames.window).expand({1, spectra.size(1), length}));

  const int64_t start = center ? length / 2 : 0;
  IntExpr kept = sums.size(1) - 2 * start;
  if (samples) kept = decide_less(sums.size(1) - start, *samples) ? sums.size(1) - start : *samples;
  require(decide_less(0, kept), "no sample is left");
  const Sym divisor = envelope.narrow(1, start, kept);
  const Sym signal = aten("div", sums.narrow(1, start, kept),
                          checked(divisor, abs(divisor) < 1e-11, "the windows leave out a sample"));
  const Sym result = padded(signal, 1, 0, samples.value_or(kept) - kept, signal.like(0));
  return x.rank() == 2 ? result.drop({0}) : result;
}

}  // namespace

void add_fft(Table& table) {
  add_transform<Spectrum::kWhole, -1>(table, "fft");
  add_transform<Spectrum::kWhole, 1>(table, "ifft");
  add_transform<Spectrum::kOfReal, -1>(table, "rfft");
  add_transform<Spectrum::kOfReal, 1>(table, "ihfft");
  add_transform<Spectrum::kToReal, -1>(table, "hfft");
  add_transform<Spectrum::kToReal, 1>(table, "irfft");

  table.add(
      "aten::_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor",
      [](const Sym& x, const Dims& dims, int64_t scaling, bool is_forward) {
        return core_transform(x, dims, scaling, Spectrum::kWhole, is_forward ? -1 : 1);
      },
      kTakesAllDTypes);
  table.add(
      "aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor",
      [](const Sym& x, const Dims& dims, int64_t scaling, bool onesided) {
        return core_transform(x, dims, scaling, onesided ? Spectrum::kOfReal : Spectrum::kWhole,
                              -1);
      },
      kTakesAllDTypes);
  table.add(
      "aten::_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor",
      [](const Sym& x, const Dims& dims, int64_t scaling, int64_t last) {
        return core_transform(x, dims, scaling, Spectrum::kToReal, 1, last);
      },
      kTakesAllDTypes);

  constexpr std::string_view kFrames =
      "Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None";
  constexpr std::string_view kForm =
      "bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? "
      "align_to_window=None";
  table.add(
      fmt::format("aten::stft({}, {}) -> Tensor", kFrames, kForm),
      [](const Sym& x, int64_t length, std::optional<int64_t> hop, std::optional<int64_t> width,
         const std::optional<Sym>& window, bool normalized, std::optional<bool> onesided,
         std::optional<bool> returns_complex, std::optional<bool> aligns) {
        return stft(x, length, hop, width, window, false, "", normalized, onesided, returns_complex,
                    aligns);
      },
      kTakesAllDTypes);
  table.add(
      fmt::format("aten::stft.center({}, bool center=True, str pad_mode=\"reflect\", {}) -> Tensor",
                  kFrames, kForm),
      stft, kTakesAllDTypes);
  table.add(fmt::format("aten::istft({}, bool center=True, bool normalized=False, bool? "
                        "onesided=None, int? length=None, bool return_complex=False) -> Tensor",
                        kFrames),
            istft, kTakesAllDTypes);
}

}  // namespace fuseline::ops
