#include "runtime/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <array>

#include "ops/primitives.h"

namespace anf::vm {
namespace {

// Each operator, and its form with a generator.
constexpr std::array<std::pair<std::string_view, std::string_view>, 20> kSeededForms = {{
    {"rand", "rand.generator"},
    {"randn", "randn.generator"},
    {"randint", "randint.generator"},
    {"randint.low", "randint.low_generator"},
    {"randperm", "randperm.generator"},
    {"rand_like", "rand_like.generator"},
    {"randn_like", "randn_like.generator"},
    {"randint_like", "randint_like.generator"},
    {"bernoulli", "bernoulli"},
    {"bernoulli.p", "bernoulli.p"},
    {"bernoulli.Tensor", "bernoulli.Tensor"},
    {"cauchy", "cauchy"},
    {"exponential", "exponential"},
    {"log_normal", "log_normal"},
    {"normal.float_float", "normal.float_float"},
    {"normal.float_Tensor", "normal.float_Tensor"},
    {"normal.Tensor_float", "normal.Tensor_float"},
    {"normal.Tensor_Tensor", "normal.Tensor_Tensor"},
    {"normal_functional", "normal_functional"},
    {"uniform", "uniform"},
}};

bool is_on_cpu(const IValue& argument) {
  if (argument.isTensor()) return is_plain(argument.toTensor()) && argument.toTensor().is_cpu();
  return !argument.isDevice() || argument.toDevice().is_cpu();
}

}  // namespace

// All that decides a CPU generator's next numbers.
class GeneratorState {
 public:
  explicit GeneratorState(const at::Generator& generator)
      : GeneratorState(*generator.get<at::CPUGeneratorImpl>()) {}

  void give_to(const at::Generator& generator) const {
    auto* impl = generator.get<at::CPUGeneratorImpl>();
    at::mt19937 engine = impl->engine();
    engine.set_data(data_);
    impl->set_engine(engine);
    impl->set_next_float_normal_sample(next_float_);
    impl->set_next_double_normal_sample(next_double_);
  }

  bool operator==(const GeneratorState& other) const {
    return data_.seed_ == other.data_.seed_ && data_.left_ == other.data_.left_ &&
           data_.next_ == other.data_.next_ && data_.state_ == other.data_.state_ &&
           next_float_ == other.next_float_ && next_double_ == other.next_double_;
  }

 private:
  explicit GeneratorState(at::CPUGeneratorImpl& impl)
      : data_(impl.engine().data()),
        next_float_(impl.next_float_normal_sample()),
        next_double_(impl.next_double_normal_sample()) {}

  at::mt19937_data_pod data_;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
};

// What `keep_draws` gives. To the rest of the VM it is an empty list.
struct DrawList : Holder {
  // One result, or else a series of draws from the replay's own generator.
  struct Entry {
    Register result;
    int64_t series = 0;
    std::unique_ptr<const GeneratorState> start;  // Null if it goes on from the last series.
  };

  std::vector<Entry> draws;
};

std::unique_ptr<const SeededCall> SeededCall::of(const Primitive& primitive,
                                                 std::vector<const Value*> constants) {
  const auto* form =
      std::ranges::find(kSeededForms, primitive.name, [](const auto& pair) { return pair.first; });
  const Primitive* seeded = form == kSeededForms.end() ? nullptr : find_primitive(form->second);
  if (!seeded || seeded->position("generator") < 0) return nullptr;
  const int position = seeded->position("generator");
  const bool is_extra = seeded != &primitive;
  if (is_extra) constants.insert(constants.begin() + position, nullptr);
  if (constants.size() != seeded->arguments.size()) return nullptr;
  return std::make_unique<SeededCall>(AtenCall(*seeded, constants), position, is_extra);
}

Register SeededCall::operator()(std::vector<IValue> arguments,
                                const at::Generator& generator) const {
  if (is_extra_) arguments.emplace(arguments.begin() + static_cast<ptrdiff_t>(position_));
  arguments[position_] = generator;
  return Register(call_(arguments));
}

struct Draws::Scope {
  void add(const Register& result) const { log->draws.push_back({result}); }

  void add(const Register& result, const GeneratorState& before, const GeneratorState& after) {
    std::vector<DrawList::Entry>& draws = log->draws;
    if (!end || *end != before) {
      // Another draw has come between. If that goes on, a small result is cheaper than a state.
      const bool is_small = result.value().toTensor().nbytes() < sizeof(GeneratorState);
      if (end && is_small) return add(result);
      draws.push_back({.start = std::make_unique<GeneratorState>(before)});
    } else if (draws.back().series == 0) {
      draws.emplace_back();
    }
    ++draws.back().series;
    end = after;
  }

  c10::intrusive_ptr<DrawList> log;
  bool repeats = false;
  std::optional<GeneratorState> end;  // Where the last series has left the generator.
  // Of a replay.
  bool goes_on = false;  // Past the end of the list, it draws anew and keeps that.
  size_t position = 0;
  int64_t done = 0;  // Of the current series.
  at::Generator generator;
};

Draws::Draws(DrawLog* log) {
  if (!log) return;
  if (!log->list.holder())
    log->list = Register(c10::intrusive_ptr<Holder>(c10::make_intrusive<DrawList>()));
  repeat(log->list);
  scopes_[0].goes_on = true;
}

Draws::~Draws() = default;

Register Draws::keep(bool is_on) {
  if (is_on) {
    scopes_.push_back({c10::make_intrusive<DrawList>()});
    depth_ = scopes_.size();
    return {};
  }
  TORCH_INTERNAL_ASSERT(!scopes_.empty() && !scopes_.back().repeats);
  Register list(c10::intrusive_ptr<Holder>(std::move(scopes_.back().log)));
  scopes_.pop_back();
  depth_ = scopes_.size();
  return list;
}

void Draws::repeat(const Register& list) {
  if (list.is(Register::Tag::None)) {
    TORCH_INTERNAL_ASSERT(!scopes_.empty() && scopes_.back().repeats);
    scopes_.pop_back();
  } else {
    auto* log = dynamic_cast<DrawList*>(list.holder());
    TORCH_INTERNAL_ASSERT(log);
    scopes_.push_back({c10::intrusive_ptr<DrawList>::reclaim_copy(log), true});
  }
  depth_ = scopes_.size();
}

std::span<Draws::Scope> Draws::keepers() {
  const auto replay = std::ranges::find(scopes_.rbegin(), scopes_.rend(), true, &Scope::repeats);
  return {replay.base(), scopes_.end()};
}

Register Draws::next(c10::function_ref<Register()> draw, const SeededCall* seeded,
                     const std::vector<IValue>& arguments) {
  if (Scope& first = scopes_[0]; first.goes_on && first.position == first.log->draws.size()) {
    first.repeats = false;
  }
  if (const size_t keeping = keepers().size(); keeping < scopes_.size()) {
    return replay(scopes_[scopes_.size() - keeping - 1], seeded, arguments);
  }
  // A dispatch mode must see the operator that the user called.
  if (seeded && std::ranges::all_of(arguments, is_on_cpu) &&
      !c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    if (std::optional<Register> result = draw_privately(*seeded, arguments)) return *result;
  }
  Register result = draw();
  for (const Scope& keeper : keepers()) keeper.add(result);
  return result;
}

// Draws from a copy of the default generator, and then moves that one on. Nothing, if another
// thread has drawn meanwhile. Its lock isn't held throughout, since an operator may take the GIL.
std::optional<Register> Draws::draw_privately(const SeededCall& seeded,
                                              const std::vector<IValue>& arguments) {
  at::Generator shared = at::detail::getDefaultCPUGenerator();
  std::unique_lock lock(shared.mutex());
  const GeneratorState before(shared);
  lock.unlock();
  if (!own_.defined()) own_ = at::detail::createCPUGenerator();
  before.give_to(own_);
  Register result = seeded(arguments, own_);
  const GeneratorState after(own_);
  lock.lock();
  const bool is_undisturbed = GeneratorState(shared) == before;
  if (is_undisturbed) after.give_to(shared);
  lock.unlock();
  if (!is_undisturbed) return std::nullopt;
  for (Scope& keeper : keepers()) keeper.add(result, before, after);
  return result;
}

Register Draws::replay(Scope& scope, const SeededCall* seeded,
                       const std::vector<IValue>& arguments) {
  const std::vector<DrawList::Entry>& draws = scope.log->draws;
  TORCH_CHECK(scope.position < draws.size() && (seeded || draws[scope.position].series == 0),
              "a loop that was run again for backward did not draw as it had in forward");
  const DrawList::Entry& entry = draws[scope.position];
  if (entry.series == 0) {
    ++scope.position;
    for (const Scope& keeper : keepers()) keeper.add(entry.result);
    return entry.result;
  }
  if (!scope.generator.defined()) scope.generator = at::detail::createCPUGenerator();
  if (entry.start && scope.done == 0) entry.start->give_to(scope.generator);
  if (++scope.done == entry.series) {
    scope.done = 0;
    ++scope.position;
  }
  const GeneratorState before(scope.generator);
  Register result = (*seeded)(arguments, scope.generator);
  for (Scope& keeper : keepers()) keeper.add(result, before, GeneratorState(scope.generator));
  return result;
}

}  // namespace anf::vm
