#include "formats/script/pickle.h"

#include <bit>
#include <cstring>
#include <unordered_map>

#include "fuseline/support/ranges.h"

namespace fuseline::script {
namespace {

constexpr size_t kMostPickleBytes = 256 << 20;
constexpr size_t kMostPickledValues = 4'000'000;

/// The instructions of protocol 2 that PyTorch writes, under Python's names for them.
enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersid = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kBuild = 'b',
  kGlobal = 'c',
  kDict = 'd',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kList = 'l',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kBinUnicode8 = 0x8d,
};

/// Each of these returns its first argument. The names in `__main__` are from PyTorch 1.1.
constexpr std::string_view kWrappers[] = {
    "torch.jit._pickle.build_intlist",    "torch.jit._pickle.build_doublelist",
    "torch.jit._pickle.build_boollist",   "torch.jit._pickle.build_tensorlist",
    "torch.jit._pickle.restore_type_tag", "__main__.IntList"};

/// These take the number of a tensor.
constexpr std::string_view kTensorFinders[] = {"torch.jit._pickle.build_tensor_from_id",
                                               "__main__.TensorID"};

/// Names that make what no graph can hold, and what that is called.
constexpr std::pair<std::string_view, std::string_view> kUnsupportedMakers[] = {
    {"torch._utils._rebuild_qtensor", "quantized_tensor"},
    {"torch._utils._rebuild_sparse_tensor", "sparse_tensor"},
    {"torch._utils._rebuild_nested_tensor", "nested_tensor"}};

bool is_own_class(std::string_view name) { return name.starts_with("__torch__."); }

bool is_harmless_name(std::string_view name) {
  return is_own_class(name) || contains(kWrappers, name) || contains(kTensorFinders, name) ||
         name == "collections.OrderedDict" || name == "builtins.complex" ||
         name == "torch.device" || name.starts_with("torch._utils._rebuild_") ||
         name.starts_with("torch.per_") ||
         (name.starts_with("torch.") && name.ends_with("Storage"));
}

Dims integers_of(const Pickled& tuple) {
  require(tuple.items.size() <= kMaxRank, "a tensor may have at most {} dimensions", kMaxRank);
  return mapped(tuple.items, [](const Pickled* item) { return item->integer(); });
}

}  // namespace

const std::string& Pickled::text() const { return datum.as<std::string>(); }
double Pickled::real() const { return datum.as<double>(); }
int64_t Pickled::integer() const { return datum.as<int64_t>(); }

Pickled& Pickled::item(size_t index) const {
  require(index < items.size(), "one of its values has too few items");
  return *items[index];
}

class Unpickler::Machine {
 public:
  Machine(Unpickler& owner, std::string_view bytes, const std::string& folder)
      : owner_(owner), bytes_(bytes), folder_(folder) {}

  Pickled& run() {
    for (auto opcode = number<Opcode>(); opcode != Opcode::kStop; opcode = number<Opcode>()) {
      require(stack_.size() + marks_.size() + memo_.size() <= kMostPickledValues,
              "it has more than {} values", kMostPickledValues);
      step(opcode);
    }
    return pop();
  }

 private:
  using enum Pickled::Kind;

  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProto: take(1); return;
      case Opcode::kMark: return marks_.push_back(stack_.size());
      case Opcode::kNone: return push_plain({});
      case Opcode::kNewTrue: return push_plain(true);
      case Opcode::kNewFalse: return push_plain(false);
      case Opcode::kBinInt1: return push_plain(int{number<uint8_t>()});
      case Opcode::kBinInt2: return push_plain(int{number<uint16_t>()});
      case Opcode::kBinInt: return push_plain(number<int32_t>());
      case Opcode::kLong1: return push_plain(long_integer());
      case Opcode::kBinFloat:
        return push_plain(std::bit_cast<double>(__builtin_bswap64(number<uint64_t>())));
      case Opcode::kBinString:
      case Opcode::kBinUnicode: return push_plain(std::string(take(number<uint32_t>())));
      case Opcode::kBinUnicode8: return push_plain(std::string(take(number<uint64_t>())));

      case Opcode::kEmptyTuple: return gather(kTuple, 0);
      case Opcode::kTuple1: return gather(kTuple, 1);
      case Opcode::kTuple2: return gather(kTuple, 2);
      case Opcode::kTuple3: return gather(kTuple, 3);
      case Opcode::kTuple: return gather(kTuple, count_since_mark());
      case Opcode::kEmptyList: return gather(kList, 0);
      case Opcode::kList: return gather(kList, count_since_mark());
      case Opcode::kAppends: return extend(kList);
      case Opcode::kEmptyDict: return gather(kDict, 0);
      case Opcode::kDict: return gather(kDict, count_since_mark());
      case Opcode::kSetItems: return extend(kDict);

      case Opcode::kBinPut: memo_[number<uint8_t>()] = &top(); return;
      case Opcode::kLongBinPut: memo_[number<uint32_t>()] = &top(); return;
      case Opcode::kBinGet: return recall(number<uint8_t>());
      case Opcode::kLongBinGet: return recall(number<uint32_t>());

      case Opcode::kGlobal: return push_name();
      case Opcode::kBinPersid: return;  // The tuple that describes a storage stands for it.
      case Opcode::kNewObj: return make_object();
      case Opcode::kBuild: return set_state();
      case Opcode::kReduce: return reduce();
      default:
        fail<Unsupported>("it has the instruction {:#04x}, which PyTorch does not write",
                          static_cast<int>(opcode));
    }
  }

  std::string_view take(size_t count) {
    require(count <= bytes_.size(), "it is cut short");
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  int64_t long_integer() {
    require(number<uint8_t>() == sizeof(int64_t), "it has an int of other than 64 bits");
    return number<int64_t>();
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n'));
    take(1);
    return text;
  }

  void push(Pickled value) { stack_.push_back(&owner_.add(std::move(value))); }
  void push_plain(Datum datum) { push({.datum = std::move(datum)}); }

  Pickled& top() {
    require(!stack_.empty(), "an instruction lacks its operand");
    return *stack_.back();
  }

  Pickled& pop() {
    Pickled& value = top();
    stack_.pop_back();
    return value;
  }

  size_t count_since_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size(), "an instruction lacks its mark");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void gather(Pickled::Kind kind, size_t count) {
    require(count <= stack_.size() && (kind != kDict || count % 2 == 0),
            "an instruction lacks its operand");
    require((owner_.items_ += count) <= 4 * kMostPickledValues, "it has too many items");
    Pickled container{.kind = kind, .items = {stack_.end() - count, stack_.end()}};
    stack_.resize(stack_.size() - count);
    push(std::move(container));
  }

  void extend(Pickled::Kind kind) {
    gather(kind, count_since_mark());
    Pickled& more = pop();
    require(top().kind == kind, "it adds items to a value that takes none");
    append(top().items, std::exchange(more.items, {}));
  }

  void recall(uint32_t key) {
    const auto found = memo_.find(key);
    require(found != memo_.end(), "it refers to a value that it has not kept");
    stack_.push_back(found->second);
  }

  void push_name() {
    constexpr size_t kMostNameBytes = 1024;
    const std::string_view module = line();
    const std::string name = fmt::format("{}.{}", module, line());
    require<Unsupported>(is_harmless_name(name) && name.size() <= kMostNameBytes,
                         "it names {:.200}, and a model's file may only hold data", name);
    push({.kind = kName, .name = name});
  }

  void make_object() {
    pop();
    const Pickled& made_of = pop();
    require(made_of.kind == kName, "it makes an object of what is no class");
    push({.kind = kObject, .name = made_of.name});
  }

  void set_state() {
    Pickled& state = pop();
    require(top().kind == kObject && top().items.empty(), "it gives a state to what takes none");
    if (is_own_class(top().name)) return top().items.push_back(&state);
    const std::string function = pop().name;
    call(function, {.kind = kTuple, .items = {&state}});
  }

  void reduce() {
    Pickled& arguments = pop();
    const Pickled& function = pop();
    require(function.kind == kName, "it calls what is no function");
    if (!is_own_class(function.name)) return call(function.name, arguments);
    push({.kind = kMember, .name = function.name, .items = {&arguments}});
  }

  void call(const std::string& function, const Pickled& arguments) {
    if (contains(kWrappers, function)) return stack_.push_back(&arguments.item(0));
    if (contains(kTensorFinders, function)) {
      const auto number = static_cast<uint64_t>(arguments.item(0).integer());
      require(number < owner_.numbered_tensors.size(), "it refers to a tensor that is not there");
      return stack_.push_back(owner_.numbered_tensors[number]);
    }
    if (function == "collections.OrderedDict") return gather(kDict, 0);
    if (function == "builtins.complex")
      return push_plain(Complex(arguments.item(0).real(), arguments.item(1).real()));
    if (function == "torch.device") return push_plain(device_named(arguments.item(0).text()));
    if (function.starts_with("torch._utils._rebuild_tensor")) return rebuild_tensor(arguments);
    for (const auto& [maker, what] : kUnsupportedMakers) {
      if (function == maker) return push({.kind = kUnsupported, .name = std::string(what)});
    }
    fail<Unsupported>("it calls {}, and a model's file may only hold data", function);
  }

  static Device device_named(const std::string& name) {
    require(
        !name.empty() && all_of(name, [](unsigned char c) { return std::isalnum(c) || c == ':'; }),
        "the name of a device is damaged");
    return {name};
  }

  /// The storage is a tuple with its class and its entry, whatever device it was on.
  void rebuild_tensor(const Pickled& arguments) {
    constexpr size_t kMetadata = 6;
    if (arguments.items.size() > kMetadata && !arguments.item(kMetadata).items.empty())
      return push({.kind = kUnsupported, .name = "lazily_negated_or_conjugated_tensor"});
    const Pickled& storage = arguments.item(0);
    std::string_view dtype = storage.item(1).name;
    require(dtype.starts_with("torch.") && dtype.ends_with("Storage"),
            "a tensor lacks its storage");
    dtype = dtype.substr(0, dtype.rfind("Storage")).substr(dtype.find('.') + 1);
    stack_.push_back(
        &owner_.add_tensor(dtype, folder_ + storage.item(2).text(), integers_of(arguments.item(2)),
                           integers_of(arguments.item(3)), arguments.item(1).integer()));
  }

  Unpickler& owner_;
  std::string_view bytes_;
  const std::string& folder_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint32_t, Pickled*> memo_;
};

Pickled& Unpickler::add(Pickled value) {
  require(values_.size() < kMostPickledValues, "its pickles have more than {} values",
          kMostPickledValues);
  return values_.emplace_back(std::move(value));
}

Pickled& Unpickler::add_tensor(std::string_view name, const std::string& entry, const Dims& sizes,
                               const Dims& strides, int64_t offset) {
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::ir_name, name);
  if (!dtype) return add({.kind = Pickled::Kind::kUnsupported, .name = std::string(name)});
  return add({.datum = storages_.window(entry, *dtype, sizes, strides, offset)});
}

Pickled& Unpickler::read(const std::string& name, const std::string& folder) {
  const std::string bytes = archive_.text(name, kMostPickleBytes - bytes_read_);
  bytes_read_ += bytes.size();
  try {
    return Machine(*this, bytes, folder).run();
  } catch (Error& error) {
    error.add_context(name.substr(name.find('/') + 1) + ": ");
    throw;
  }
}

}  // namespace fuseline::script
