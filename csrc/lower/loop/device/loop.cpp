#include "lower/loop/device/loop.h"

#include <algorithm>

#include "kernels/cpu/routines.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/source.h"
#include "kernels/ir/elementary.h"
#include "kernels/ir/llvm.h"
#include "lower/loop/device/trip.h"
#include "lower/loop/lanes.h"
#include "lower/loop/numbers.h"
#include "lower/loop/parameters.h"
#include "lower/loop/sharing.h"
#include "ops/control.h"
#include "runtime/device_loop.h"

namespace anf::vm::loop::device {
namespace {

// Writes either of a DeviceLoop's two functions. The carries are those of the kernel IR's loop.
class FunctionEmitter {
 public:
  using Parameter = NativeLoop::Parameter;
  using Sort = Parameter::Sort;

  FunctionEmitter(Graph* body, const Manager& manager, NativeLoop& plan, const DeviceLoop& loop)
      : body_(body), manager_(manager), plan_(plan), loop_(loop), frame_(plan, 0) {}

  ir::Function for_host() && {
    emit_trips(frame_.read(loop_.writes, ir::Scalar::Bool), [&](const std::vector<Held>& next) {
      for (size_t i = 0; i < next.size(); ++i) {
        const Parameter& carry = plan_.parameters[i];
        if (next[i].number) ir::store({frame_.address(carry.word)}, *next[i].number);
        if (next[i].present) ir::store({frame_.address(carry.present)}, *next[i].present);
      }
      ir::store({frame_.address(loop_.trips)},
                frame_.read(loop_.trips, ir::Scalar::I64) + frame_.builder.integer(1));
      frame_.builder.require(next[0].number.value(), NativeLoop::kFinished);
    });
    return std::move(frame_.builder).finish();
  }

  ir::Function for_device(const std::optional<Size>& lanes) && {
    ir::Builder& builder = frame_.builder;
    const ir::Value lane =
        builder.add(ir::Op::BlockIndex, {}, {}) * builder.integer(DeviceLoop::kBlockThreads) +
        builder.add(ir::Op::ThreadIndex, {}, {});
    thread_.emplace(frame_, lanes, lane);
    builder.when(lane < frame_.value_of(loop_.lanes), [&] {
      const std::vector<Held> last = emit_trips(thread_->is_first(), [](const auto&) {});
      for (size_t i = 0; i < last.size(); ++i) {
        if (plan_.parameters[i].sort == Sort::Carry) store_last(plan_.parameters[i], last[i]);
      }
    });
    return std::move(builder).finish();
  }

 private:
  Held first_value(size_t index) {
    const Parameter& parameter = plan_.parameters[index];
    if (parameter.sort == Sort::Unused) return {};
    const TensorType* type = parameter.type.tensor();
    if (!type) {
      const bool is_list = parameter.type.is(Kind::List);
      return {frame_.read(parameter.word, is_list ? ir::Scalar::I64 : scalar_of(parameter.type))};
    }
    Held tensor;
    if (parameter.present >= 0) tensor.present = frame_.read(parameter.present, ir::Scalar::Bool);
    if (!thread_) return tensor;
    const ir::Value data = frame_.read(parameter.word, ir::Scalar::Pointer);
    if (parameter.sort == Sort::Invariant) {
      tensor.memory = {data, *type};
      // NVRTC can't know that no store changes it, and would read it again on every trip.
      if (thread_->can_hold(*type)) tensor.elements = thread_->elements_of(tensor, *type);
      return tensor;
    }
    ir::Values strides;
    for (int d = 0; d < type->rank(); ++d)
      strides.push_back(frame_.read(loop_.strides[index] + d, ir::Scalar::I64));
    // A sum over the lanes starts as the first thread's term.
    const Presence reads =
        both(tensor.present, parameter.is_sum ? thread_->is_first() : Presence());
    tensor.elements = Thread::load(thread_->addresses(data, *type, strides), type->dtype, reads);
    return tensor;
  }

  // With just the parts that the first value has.
  Held as_carry(size_t index, const Held& result) {
    const Parameter& parameter = plan_.parameters[index];
    if (parameter.sort == Sort::Unused || parameter.sort == Sort::Invariant) return {};
    const TensorType* type = parameter.type.tensor();
    const Type& given = results_of(body_)[index]->type;
    if (!type) {
      if (!result.number || given.kind() != parameter.type.kind())
        throw NoCode("a carry that changes its type");
      return {result.number};
    }
    Held tensor;
    const ir::Value present = result.present ? *result.present : frame_.builder.boolean(true);
    if (parameter.present >= 0) tensor.present = present;
    if (parameter.present < 0) frame_.builder.require(present, ir::kGivesUp);
    if (!given.tensor() || given.tensor()->sizes != type->sizes)
      throw NoCode("a carry that changes its type");
    if (thread_) tensor.elements = thread_->elements_of(result, *type);
    return tensor;
  }

  template <class Visit>
  void each_carried(std::vector<Held>& values, Visit visit) const {
    for (size_t i = 0; i < plan_.carries; ++i) {
      if (plan_.parameters[i].sort == Sort::Invariant) continue;
      if (values[i].number) visit(*values[i].number);
      if (values[i].present) visit(*values[i].present);
      for (ir::Value& element : values[i].elements) visit(element);
    }
  }

  // Gives the carries' last values.
  std::vector<Held> emit_trips(ir::Value writes,
                               const std::function<void(const std::vector<Held>&)>& end_trip) {
    std::vector<Held> values;
    for (size_t i = 0; i < plan_.parameters.size(); ++i) values.push_back(first_value(i));
    const auto packed = [&](std::vector<Held>& from) {
      ir::Values carries;
      each_carried(from, [&](ir::Value value) { carries.push_back(value); });
      return carries;
    };
    const auto unpack = [&](const ir::Values& carries) {
      auto next = carries.begin();
      each_carried(values, [&](ir::Value& value) { value = *next++; });
    };
    const auto trip = [&](ir::Value, const ir::Values& carries) {
      unpack(carries);
      std::vector<Held> next =
          emit_trip(frame_, body_, manager_, thread_ ? &*thread_ : nullptr, writes, values);
      for (size_t i = 0; i < next.size(); ++i) next[i] = as_carry(i, next[i]);
      end_trip(next);
      return packed(next);
    };
    const ir::Value fuel = frame_.read(NativeLoop::kFuel, ir::Scalar::I64);
    unpack(frame_.builder.repeat(frame_.builder.integer(0), fuel, 1, packed(values), trip));
    values.resize(plan_.carries);
    return values;
  }

  void store_last(const Parameter& carry, const Held& last) {
    Held::Memory memory{frame_.read(carry.spare, ir::Scalar::Pointer), *carry.type.tensor()};
    if (carry.is_sum) {
      for (Size& stride : memory.type.strides.value()) stride = stride * loop_.lanes;
      memory.type.sizes.push_back(loop_.lanes);
      memory.type.strides->push_back(1);
    }
    thread_->store(memory, last.elements);
  }

  Graph* body_;
  const Manager& manager_;
  NativeLoop& plan_;
  const DeviceLoop& loop_;
  Frame frame_;
  std::optional<Thread> thread_;
};

// One region adds up every element of every carry that is a sum over the lanes.
kernels::SymbolicRegion sums_over_lanes(const NativeLoop& plan, const Size& lanes) {
  constexpr size_t kMostSums = 64;
  kernels::SymbolicRegion region{kernels::Element::F64, {lanes}};
  for (const NativeLoop::Parameter& carry : plan.parameters) {
    const TensorType* type = carry.type.tensor();
    for (int64_t k = 0; carry.is_sum && k < type->numel().hint(); ++k) {
      const auto element =
          type->dtype == DType::Float ? kernels::Element::F32 : kernels::Element::F64;
      const auto step = static_cast<int>(region.steps.size());
      region.inputs.push_back({element, {1}});
      region.steps.push_back({Math::Load, {step}});
      region.outputs.push_back({step, {element, {0}}});
    }
  }
  if (region.steps.size() > kMostSums) throw NoCode("many sums over the lanes");
  return region;
}

std::shared_ptr<NativeLoop> compile_along(Graph* body, const Manager& manager,
                                          const std::optional<Lanes>& lanes,
                                          kernels::cuda::Module& module) {
  const auto plan = std::make_shared<NativeLoop>();
  const Device device = device_of(body);
  Frame frame(*plan, 0);
  describe_parameters(frame, manager, body, device);
  // The CPU tells whether results share memory by comparing them, which here would be a wait.
  find_sharing(body, manager, *plan);
  if (!plan->twins.empty()) throw NoCode("a result that may be another tensor");
  const auto loop = std::make_shared<DeviceLoop>();
  loop->lanes = lanes ? lanes->count : 1;
  loop->trips = frame.add_word();
  loop->writes = frame.add_word();
  for (size_t i = 0; i < plan->parameters.size(); ++i) {
    NativeLoop::Parameter& carry = plan->parameters[i];
    loop->strides.push_back(plan->words);
    if (carry.sort != NativeLoop::Parameter::Sort::Carry) continue;
    plan->words += static_cast<int>(carry.type.tensor()->rank());
    carry.spare = frame.add_word();
    carry.is_sum = lanes && lanes->sums.contains(body->parameters[i]);
  }
  const ir::Function kernel = FunctionEmitter(body, manager, *plan, *loop)
                                  .for_device(lanes ? std::optional(lanes->count) : std::nullopt);
  loop->control = FunctionEmitter(body, manager, *plan, *loop).for_host();
  verify(loop->control);
  if (plan->words > kernels::cuda::kMostWords) throw NoCode("many operands");
  const kernels::SymbolicRegion sums = sums_over_lanes(*plan, loop->lanes);
  if (!sums.steps.empty()) loop->add_up = kernels::cuda::prepare(sums, device, module);
  loop->kernel = module.add(kernel, plan->words, device);
  plan->text = print(kernel);
  if (Host* host = body->module->host().get();
      host && host->vector_bytes() > 0 && !device.is_cpu()) {
    const ir::Function* control = &loop->control;
    plan->code = host->compile(ir::to_llvm({&control, 1}, kernels::cpu::routines().library));
  }
  plan->on_device = loop;
  return plan;
}

// Along any dimension of a carry, longest first. With no lanes, one thread might hold everything.
std::vector<std::optional<Lanes>> choices_of_lanes(Graph* body, const Manager& manager) {
  Shape counts;
  for (const Node* result : results_of(body)) {
    const TensorType* type = result->type.tensor();
    for (const Size& size : type && type->has_sizes() ? type->sizes : Shape()) {
      if (size != 1 && std::ranges::count(counts, size) == 0) counts.push_back(size);
    }
  }
  std::ranges::stable_sort(counts, std::greater(), &Size::hint);
  std::vector<std::optional<Lanes>> choices;
  for (const Size& count : counts) {
    if (auto lanes = find_lanes(body, manager, count)) choices.push_back(std::move(lanes));
  }
  choices.emplace_back();
  return choices;
}

}  // namespace

Device device_of(const Graph* body) {
  for (const Node* parameter : body->parameters) {
    const TensorType* type = parameter->type.tensor();
    if (type && !type->device.is_cpu()) return type->device;
  }
  return c10::kCPU;
}

CompiledLoop compile(Graph* body, const Manager& manager, Layouts& layouts,
                     kernels::cuda::Module& module) {
  std::string obstacle;
  for (const Node* call : manager.calls(body)) {
    const TensorType* type = call->type.tensor();
    if (type && type->device != device_of(body)) return {nullptr, "tensors on two devices"};
  }
  for (const std::optional<Lanes>& lanes : choices_of_lanes(body, manager)) {
    try {
      const std::shared_ptr<NativeLoop> plan = compile_along(body, manager, lanes, module);
      for (NativeLoop::Parameter& parameter : plan->parameters) {
        if (parameter.type.tensor()) parameter.layout = layouts.of(parameter.type);
      }
      return {plan};
    } catch (const NoCode& refusal) {
      if (obstacle.empty()) obstacle = refusal.what();
    }
  }
  return {nullptr, obstacle};
}

}  // namespace anf::vm::loop::device
