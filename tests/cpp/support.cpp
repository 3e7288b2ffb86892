#include "support.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "ops/host.h"
#include "opt/functionalize.h"
#include "opt/passes.h"
#include "opt/rewrite.h"
#include "pipeline/plan.h"
#include "transforms/k/expand.h"

namespace anf::testing {
namespace {

IValue stand_in(const Type& type) {
  if (const Value* value = type.constant()) return vm::to_runtime(*value);
  if (const TensorType* tensor = type.tensor()) {
    TORCH_CHECK(tensor->strides && tensor->is_static(), "its layout is unknown");
    const vm::Layout layout(*tensor);
    int64_t extent = 1;
    for (int64_t d = 0; d < tensor->rank(); ++d) extent += layout.sizes[d] * layout.strides[d];
    const auto options = at::device(tensor->device).dtype(tensor->dtype);
    return at::zeros({extent}, options).as_strided(layout.sizes, layout.strides);
  }
  if (!type.is(Kind::Tuple)) return type.is(Kind::Float) ? IValue(0.5) : IValue(0);
  std::vector<IValue> elements;
  for (const Type& element : type.elements()) elements.push_back(stand_in(element));
  return c10::ivalue::Tuple::create(std::move(elements));
}

Type type_seen(const IValue& value) {
  if (value.isTensor() && !vm::is_zero(value)) return vm::type_of(value.toTensor());
  if (!value.isTuple()) return Type::of(vm::to_constant(value)).kind();
  std::vector<Type> elements;
  for (const IValue& element : value.toTupleRef().elements())
    elements.push_back(type_seen(element));
  return Type::tuple(std::move(elements));
}

class ProbingHost : public Host {
 public:
  std::shared_ptr<const Callback> native(const Primitive&, const Origin&) override {
    return nullptr;
  }
  void poll() override {}

 private:
  Type ask(const Primitive& primitive, std::span<const Type> operands) override {
    if (primitive.name == "nonzero") return Kind::Any;  // Its size depends on the data.
    try {
      std::vector<IValue> stack;
      for (const Type& operand : operands) stack.push_back(stand_in(operand));
      return type_seen(vm::AtenCall(primitive)(stack));
    } catch (const c10::Error&) {
      return Kind::Any;
    }
  }
};

}  // namespace

std::shared_ptr<Host> probing_host() { return std::make_shared<ProbingHost>(); }

at::Tensor tensor(const std::vector<double>& values) { return at::tensor(values, at::kDouble); }

at::Tensor sample(const Ints& sizes, int seed) {
  return at::rand(sizes, at::detail::createCPUGenerator(seed + 1), at::kDouble).add(0.5);
}

void seed(uint64_t value) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(value);
}

vm::Executable compile(const std::string& text, const std::vector<IValue>& arguments,
                       vm::Tier tier) {
  Module module(probing_host());
  std::vector<Type> types;
  for (const IValue& argument : arguments) types.push_back(type_seen(argument));
  Graph* graph = specialize(read(text, module), types, module);
  while (rewrite(graph, std::vector<Rewrite>{inline_calls})) infer_types(graph);
  functionalize(graph);
  pin_observed(graph);
  differentiate(graph);
  return {compile_bytecode(graph, tier), module.host()};
}

IValue run(const std::string& text, const std::vector<IValue>& arguments, vm::Tier tier) {
  return compile(text, arguments, tier).run(arguments);
}

::testing::AssertionResult close(const IValue& got, const at::Tensor& want, double tolerance) {
  const bool same = got.isTensor() && !vm::is_zero(got) && got.toTensor().sizes() == want.sizes() &&
                    got.toTensor().dtype() == want.dtype() &&
                    at::allclose(got.toTensor(), want, tolerance, tolerance, true);
  if (same) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "got\n" << got << "\nbut wanted\n" << want;
}

}  // namespace anf::testing
