// Fourier transforms, by Stockham's form of the FFT. Each lane of a vector has a signal of its own,
// so all lengths fill the vectors, and no pass moves anything between lanes.
//
//   for each vector's worth of signals, in parallel:
//     copy them into scratch memory, transposed in registers if each is contiguous
//     for each radix: a pass of butterflies into a second scratch memory, and the two swap
//     copy them out in the same way
//
// A real signal is transformed as a complex one of half its length, with one more pass.

#include "ops/roots_of_unity.h"
#include "schedules/butterflies.h"
#include "schedules/emitter.h"
#include "schedules/transposition.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

class FourierSchedule {
 public:
  explicit FourierSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        fourier_(emitter.nest.fourier.value()),
        dtype_(emitter.nest.exprs.front().dtype),
        math_(builder_, dtype_, fourier_.sign),
        is_real_(fourier_.input.parts == 1 || fourier_.output.parts == 1),
        points_(is_real_ ? fourier_.length / 2 : fourier_.length),
        lanes_(Lanes::of(count_lanes(), count_lanes())) {}

  void emit() {
    const Nest& nest = emitter_.nest;
    std::vector<Emitter::Tiling> tilings;
    for (const IntExpr& axis : nest.axes)
      tilings.push_back({axis, axis == nest.axes.back() ? lanes_.count : 1});
    const Tensor roots = Tensor::empty(complex_dtype(dtype_), {fourier_.length});
    for (int64_t turns = 0; turns < fourier_.length; ++turns)
      roots.set(turns, root_of_unity(fourier_.sign * turns, fourier_.length));
    roots_ = emitter_.constant(
        roots.reinterpreted(dtype_, {2 * fourier_.length}, {1}, 0, roots.owner()));

    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      const bool has_lanes = lanes_.count > 1;
      const IntExpr count = has_lanes ? spans.back().length : 1;
      const auto side = [&](const Fourier::Side& which, int buffer, const IntExpr& address) {
        const IntExpr first = address.substitute(which.number, 0).substitute(which.part, 0);
        return Signals{emitter_.memory_of(buffer),
                       (has_lanes ? scope.at(spans.back(), 0) : scope).resolve(first),
                       has_lanes ? address.stride_along(nest.axes.back()).value() : 0,
                       address.stride_along(which.number).value(),
                       address.stride_along(which.part).value(),
                       count,
                       which.count,
                       which.parts};
      };
      for (int& memory : work_)
        memory = builder_.scratch(dtype_, (2 * points_ + 2 + lanes_.count) * lanes_.count);
      copy_in(side(fourier_.input, nest.exprs.front().buffer, nest.exprs.front().index));
      transform();
      copy_out(side(fourier_.output, nest.stores.front().buffer, nest.stores.front().address));
    });
    emitter_.finish_kernel(
        "fft", estimate(count_points(nest.axes)) * fourier_.cycles_per_vector() / lanes_.count);
  }

 private:
  using Number = Butterflies::Number;

  /// The signals of one item in the input or the output.
  struct Signals {
    int memory;
    IntExpr start;
    IntExpr signal_stride;
    IntExpr number_stride;
    IntExpr part_stride;
    IntExpr count;
    int64_t numbers;
    int parts;

    bool is_contiguous() const {
      return number_stride == parts && (parts == 1 || part_stride == 1);
    }

    /// Lanes past the last signal have its place.
    IntExpr start_of(int lane) const { return start + min(lane, count - 1) * signal_stride; }
  };

  /// Fewer than a vector has if the signals are few, or so long that they would leave L2.
  int count_lanes() const {
    const Shape& axes = emitter_.nest.axes;
    int lanes = axes.empty() ? 1 : lanes_for(axes.back().extent(), emitter_.narrow_lanes());
    while (lanes > 4 && 4 * points_ * lanes * size_of(dtype_) > emitter_.target.caches.l2_bytes / 2)
      lanes /= 2;
    return lanes;
  }

  // Scratch memory has a vector for each float of a signal, in the order of an interleaved one.
  Register load(const IntExpr& place) {
    return builder_.load(work_[0], place * lanes_.count + lanes_.variable, lanes_);
  }
  void store(int memory, const IntExpr& place, const Register& value) {
    builder_.store(memory, place * lanes_.count + lanes_.variable, value, lanes_);
  }
  Number load_number(const IntExpr& place) { return {load(2 * place), load(2 * place + 1)}; }
  void store_number(int memory, const IntExpr& place, const Number& value) {
    store(memory, 2 * place, value.real);
    store(memory, 2 * place + 1, value.imag);
  }
  Number root(const IntExpr& turns) {
    return {builder_.load(roots_, 2 * turns), builder_.load(roots_, 2 * turns + 1)};
  }
  Register constant(double value) { return builder_.literal(Scalar(value).to(dtype_)); }

  /// Calls `copy` on runs of floats that fill a vector, and then on the rest.
  void for_each_run(const Signals& signals,
                    const std::function<void(const IntExpr&, const Lanes&)>& copy) {
    const auto [runs, rest] = std::div(signals.numbers * signals.parts, int64_t{lanes_.count});
    builder_.loop(runs, [&](const IntExpr& run) { copy(run * lanes_.count, lanes_); });
    if (rest > 0) copy(runs * lanes_.count, Lanes::of(lanes_.count, rest));
  }

  void copy_in(const Signals& signals) {
    if (signals.is_contiguous() && lanes_.count > 1) {
      for_each_run(signals, [&](const IntExpr& first, const Lanes& run) {
        std::vector<Register> lines(lanes_.count);
        for (int lane = 0; lane < lanes_.count; ++lane)
          lines[lane] =
              builder_.load(signals.memory, signals.start_of(lane) + first + run.variable, run);
        transpose_lines(builder_, lines);
        for (int line = 0; line < lanes_.count; ++line) store(work_[0], first + line, lines[line]);
      });
    } else {
      for_each_number(
          signals, [&](const IntExpr& number, const IntExpr& start, const Lanes& lanes) {
            for (int part = 0; part < signals.parts; ++part) {
              const IntExpr address =
                  start + part * signals.part_stride + lanes.variable * signals.signal_stride;
              store(work_[0], number * signals.parts + part,
                    builder_.load(signals.memory, address, lanes));
            }
          });
    }
    const int64_t given = signals.numbers * signals.parts;
    builder_.loop(2 * points_ + (fourier_.output.parts == 1 ? 2 : 0) - given,
                  [&](const IntExpr& place) { store(work_[0], given + place, constant(0)); });
  }

  void copy_out(const Signals& signals) {
    const double scale = fourier_.scale * (fourier_.input.parts == 1 ? 0.5 : 1);
    const auto scaled = [&](const IntExpr& place) {
      return scale == 1 ? load(place)
                        : builder_.apply(ScalarOp::kMul, {load(place), constant(scale)});
    };
    if (signals.is_contiguous() && lanes_.count > 1) {
      return for_each_run(signals, [&](const IntExpr& first, const Lanes& run) {
        std::vector<Register> lines(lanes_.count);
        for (int line = 0; line < lanes_.count; ++line)
          lines[line] = scaled(first + min(line, run.active - 1));
        transpose_lines(builder_, lines);
        // The lanes past the last signal land on it, so its own lane must come after them.
        for (int lane = lanes_.count - 1; lane >= 0; --lane)
          builder_.store(signals.memory, signals.start_of(lane) + first + run.variable, lines[lane],
                         run);
      });
    }
    for_each_number(signals, [&](const IntExpr& number, const IntExpr& start, const Lanes& lanes) {
      if (lanes.count > 1 && lanes.is_full() && signals.parts == 2 && signals.part_stride == 1 &&
          signals.signal_stride == 2)
        return store_interleaved(builder_, signals.memory, start,
                                 {scaled(2 * number), scaled(2 * number + 1)}, lanes);
      for (int part = 0; part < signals.parts; ++part) {
        const IntExpr address =
            start + part * signals.part_stride + lanes.variable * signals.signal_stride;
        builder_.store(signals.memory, address, scaled(number * signals.parts + part), lanes);
      }
    });
  }

  /// A full vector gets code of its own, since only that is moved by shuffles.
  void for_each_number(
      const Signals& signals,
      const std::function<void(const IntExpr&, const IntExpr&, const Lanes&)>& copy) {
    const auto copy_all = [&](const Lanes& lanes) {
      builder_.loop(signals.numbers, [&](const IntExpr& number) {
        copy(number, signals.start + number * signals.number_stride, lanes);
      });
    };
    builder_.when(signals.count - lanes_.count + 1, [&] { copy_all(lanes_); });
    builder_.when(lanes_.count - signals.count,
                  [&] { copy_all(Lanes::of(lanes_.count, signals.count)); });
  }

  void transform() {
    if (fourier_.output.parts == 1) {
      for (const int64_t place : {int64_t{1}, 2 * points_ + 1}) store(work_[0], place, constant(0));
      untangle(1);
    }
    int64_t done = 1;
    for (const int64_t radix : radices_of(points_)) {
      pass(radix, done);
      done *= radix;
    }
    if (fourier_.input.parts == 1) {
      store_number(work_[0], points_, load_number(0));
      untangle(-1);
    }
  }

  /// Joins each `radix` transforms of the length `done` into one.
  void pass(int64_t radix, int64_t done) {
    const int64_t rest = points_ / (done * radix);
    builder_.loop(done, [&](const IntExpr& k) {
      std::vector<Number> twiddles(radix);
      for (int64_t j = 1; j < radix && done > 1; ++j)
        twiddles[j] = root(k * (j * fourier_.length / (done * radix)));
      builder_.loop(rest, [&](const IntExpr& offset) {
        std::vector<Number> numbers(radix);
        for (int64_t j = 0; j < radix; ++j) {
          numbers[j] = load_number((k * radix + j) * rest + offset);
          if (j > 0 && done > 1) numbers[j] = math_.multiply(numbers[j], twiddles[j]);
        }
        numbers = math_.transform(numbers);
        for (int64_t j = 0; j < radix; ++j)
          store_number(work_[1], (k + done * j) * rest + offset, numbers[j]);
      });
    });
    std::swap(work_[0], work_[1]);
  }

  /// Goes between half the spectrum of a real signal, and the spectrum of its even samples plus `i`
  /// times its odd ones. `direction` is 1 for that way, and -1 for the way back, which doubles.
  void untangle(int direction) {
    builder_.loop(points_ / 2 + 1, [&](const IntExpr& k) {
      const Number own = load_number(k);
      const Number mirrored = math_.conjugate(load_number(points_ - k));
      const Number even = math_.add(own, mirrored);
      const Number odd = math_.multiply(math_.subtract(own, mirrored), root(k));
      store_number(work_[0], points_ - k, math_.conjugate(math_.add_turned(even, odd, -direction)));
      store_number(work_[0], k, math_.add_turned(even, odd, direction));
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Fourier& fourier_;
  const DType dtype_;
  const Butterflies math_;
  const bool is_real_;
  const int64_t points_;  ///< The length of the complex transform.
  const Lanes lanes_;
  int roots_ = -1;
  int work_[2] = {};  ///< The first has the signals.
};

}  // namespace

void schedule_fourier(Emitter& emitter) { FourierSchedule(emitter).emit(); }

}  // namespace fuseline::backend
