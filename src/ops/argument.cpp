#include "ops/argument.h"

#include <atomic>
#include <map>
#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/printer.h"
#include "tensor/guards.h"

namespace fuseline {

Arg::Arg(Sym value) {
  static std::atomic<uint64_t> objects = 0;
  value.object = objects.fetch_add(1, std::memory_order_relaxed) + 1;
  value_ = std::make_shared<Sym>(std::move(value));
}

Arg Arg::existing(Sym tensor) {
  Arg result;
  result.value_ = std::make_shared<Sym>(std::move(tensor));
  return result;
}

Arg::Arg(const std::vector<Sym>& tensors) : Arg(list({tensors.begin(), tensors.end()})) {}

Arg::Arg(const Scalar& number) : Arg(number.integer()) {
  if (number.dtype() == DType::kBool) value_ = number.integer() != 0;
  if (is_floating(number.dtype())) value_ = Real{number.real()};
  if (is_complex(number.dtype())) value_ = Complex(number.real(), number.imag());
}

Arg Arg::container(Type::Kind kind, std::vector<Arg> items) {
  Arg result;
  result.value_ = Sequence{std::make_shared<std::vector<Arg>>(std::move(items)), kind};
  return result;
}

Arg Arg::list(std::vector<Arg> items) { return container(Type::Kind::kList, std::move(items)); }
Arg Arg::tuple(std::vector<Arg> items) { return container(Type::Kind::kTuple, std::move(items)); }

Type::Kind Arg::kind_of(const Datum& container) {
  if (container.is<Dict>()) return Type::Kind::kDict;
  return container.is<List>() ? Type::Kind::kList : Type::Kind::kTuple;
}

Type::Kind Arg::kind() const {
  constexpr Type::Kind kKinds[] = {Type::Kind::kNone,  Type::Kind::kBool,   Type::Kind::kInt,
                                   Type::Kind::kFloat, Type::Kind::kString, Type::Kind::kDevice,
                                   Type::Kind::kTensor};
  if (is_sequence()) return std::get<Sequence>(value_).kind;
  if (is<Unknown>()) return unknown()->type.kind();
  if (is<Opaque>()) return Type::Kind::kTensor;
  if (is<Complex>()) return Type::Kind::kComplex;
  return is<Element>() ? Arg(Scalar().to(element().dtype())).kind() : kKinds[value_.index()];
}

Arg Arg::from(const Datum& datum, const std::function<Arg(const Datum&)>& leaf) {
  if (datum.is<Tensor>() || datum.is<double>()) return leaf(datum);
  if (datum.is<bool>()) return datum.as<bool>();
  if (datum.is<int64_t>()) return datum.as<int64_t>();
  if (datum.is<Complex>()) return datum.as<Complex>();
  if (datum.is<std::string>()) return datum.as<std::string>();
  if (datum.is<Device>()) return datum.as<Device>();
  if (datum.is<Opaque>()) return datum.as<Opaque>();
  if (datum.is<None>()) return {};
  auto items = mapped(*datum.items(), [&](const Datum& item) { return from(item, leaf); });
  return container(kind_of(datum), std::move(items));
}

Arg Arg::from(const Datum& datum, Tracer& tracer) {
  std::multimap<const void*, std::pair<const Tensor*, Arg>> seen;
  return from(datum, [&](const Datum& leaf) -> Arg {
    if (!leaf.is<Tensor>()) return leaf.as<double>();
    const auto& tensor = leaf.as<Tensor>();
    for (auto [other, end] = seen.equal_range(tensor.address()); other != end; ++other) {
      if (other->second.first->is_same_object(tensor)) return other->second.second;
    }
    Sym constant = tracer.constant(tensor);
    constant.object = tensor.provenance.object;
    return seen.emplace(tensor.address(), std::pair(&tensor, existing(constant)))->second.second;
  });
}

Datum Arg::to_datum(const std::function<Tensor(const Sym&)>& to_tensor,
                    const std::function<int64_t(const IntExpr&)>& size) const {
  if (is<Sym>()) return to_tensor(tensor());
  if (is<bool>()) return std::get<bool>(value_);
  if (is<IntExpr>()) return size(integer());
  if (is<Real>()) return number().real();
  if (is<Complex>()) return std::get<Complex>(value_);
  if (is<std::string>()) return text();
  if (is<Device>()) return Device{text()};
  if (is<None>()) return {};
  if (is<Opaque>()) return std::get<Opaque>(value_);
  if (is<Element>()) return Arg(to_tensor(element()).at(0)).constant();
  auto data = mapped(items(), [&](const Arg& item) { return item.to_datum(to_tensor, size); });
  if (kind() == Type::Kind::kDict) return Dict{std::move(data)};
  return is_tuple() ? Datum(Tuple{std::move(data)}) : Datum(List{std::move(data)});
}

bool Arg::is_constant() const {
  if (is_sequence()) return all_of(items(), [](const Arg& item) { return item.is_constant(); });
  if (is<IntExpr>()) return integer().is_constant();
  return is<Real>() ? !real().traced
                    : !is<Sym>() && !is<Element>() && !is<Unknown>() && !is<Opaque>();
}

bool Arg::any_leaf(const std::function<bool(const Arg&)>& test) const {
  if (!is_sequence()) return test(*this);
  return any_of(items(), [&](const Arg& item) { return item.any_leaf(test); });
}

Datum Arg::constant() const {
  return to_datum({}, [](const IntExpr& value) { return value.constant_term(); });
}

template <class T>
const T& Arg::get(std::string_view wanted) const {
  if (const T* value = std::get_if<T>(&value_)) return *value;
  require<Undecided>(!is<Element>() && !is<Unknown>(), "it needs {} that depends on the data",
                     wanted);
  fail("expected {}, but found {}", wanted, type().str());
}

const Sym& Arg::tensor() const { return *get<std::shared_ptr<Sym>>("a tensor"); }

void Arg::reshape_in_place(const Sym& view) const {
  Sym& self = *get<std::shared_ptr<Sym>>("a tensor");
  const uint64_t object = self.object;
  self = view;
  self.object = object;
}

Arg Arg::map_tensors(const std::function<Sym(const Sym&)>& replacement) const {
  std::map<const Sym*, Arg> replaced;
  const std::function<Arg(const Arg&)> visit = [&](const Arg& value) {
    if (value.is_sequence()) return container(value.kind(), mapped(value.items(), visit));
    if (!value.is<Sym>()) return value;
    const auto [place, is_new] = replaced.try_emplace(&value.tensor());
    if (is_new) {
      place->second = existing(value.tensor());
      place->second.reshape_in_place(replacement(value.tensor()));
    }
    return place->second;
  };
  return visit(*this);
}

const Real& Arg::real() const { return get<Real>("a number"); }
std::vector<Arg>& Arg::items() const { return *get<Sequence>("a list or a tuple").items; }

const std::string& Arg::text() const {
  return is<Device>() ? std::get<Device>(value_).name : get<std::string>("a string");
}

IntExpr Arg::integer() const {
  return is<bool>() ? IntExpr(std::get<bool>(value_)) : get<IntExpr>("an int");
}

Scalar Arg::number() const {
  if (is<bool>()) return std::get<bool>(value_);
  if (is<IntExpr>()) return pin(integer());
  if (is<Complex>()) return std::get<Complex>(value_);
  const Real& number = real();
  require<Undecided>(!number.from_data, "it needs a number that depends on the data");
  if (number.traced && number.inputs != 0) number.traced->tracer().pin_floats(number.inputs);
  pin(number.sizes);
  return number.value;
}

Sym Arg::as_tensor(Tracer& tracer) const {
  if (is<Sym>()) return tensor();
  if (is<Element>()) return element();
  if (is<IntExpr>()) return tracer.size(integer());
  if (const Real* number = std::get_if<Real>(&value_); number && number->traced) {
    return *number->traced;
  }
  return tracer.literal(number());
}

Type Arg::type() const {
  if (is<Sym>()) return Type::tensor(tensor().dtype(), tensor().layout());
  if (is_tuple()) return Type::tuple(mapped(items(), [](const Arg& item) { return item.type(); }));
  return erased_type();
}

Type Arg::erased_type() const {
  if (is<Unknown>()) return unknown()->type.erased();
  if (!is_sequence()) return kind();
  if (kind() == Type::Kind::kDict) {
    const auto column = [&](size_t index) {
      return list(mapped(items(), [&](const Arg& pair) { return pair.items()[index]; }))
          .erased_type()
          .element();
    };
    return Type::dict(column(0), column(1));
  }
  if (is_tuple()) {
    return Type::tuple(mapped(items(), [](const Arg& item) { return item.erased_type(); }));
  }
  // A list's items are of one kind, or None. Only the first few are looked at, as each use asks.
  const auto end = items().begin() + std::min<ptrdiff_t>(std::ssize(items()), kMaxRank);
  const auto is_none = [](const Arg& item) { return item.is<None>(); };
  const auto first = std::find_if_not(items().begin(), end, is_none);
  const Type element = first == end ? Type() : first->erased_type();
  const bool has_none =
      !element.is(Type::Kind::kOptional) && std::any_of(items().begin(), end, is_none);
  return Type::list(has_none ? Type::optional(element) : element);
}

std::string Arg::str() const {
  if (is<Sym>()) return tensor().str();
  if (is<IntExpr>()) return integer().str();
  if (is<Element>() || is<Unknown>() || (is<Real>() && real().from_data)) return type().str();
  if (is<Real>()) return Scalar(real().value).str();
  if (!is_sequence()) return literal_text(constant());

  constexpr size_t kMostShown = 8;
  const std::vector<Arg> shown(
      items().begin(), items().begin() + std::min(std::ssize(items()), ptrdiff_t{kMostShown}));
  const std::string text = join(shown, [](const Arg& item) { return item.str(); }) +
                           (items().size() > kMostShown ? ", ..." : "");
  return is_tuple() ? "(" + text + ")" : "[" + text + "]";
}

}  // namespace fuseline
