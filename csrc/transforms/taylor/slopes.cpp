#include "transforms/taylor/slopes.h"

#include "transforms/k/k_transform.h"

namespace anf::taylor {
namespace {

void list_calls(Node* node, NodeSet& seen, Nodes& calls) {
  if (!node->is_call() || !seen.insert(node).second) return;
  for (Node* operand : node->operands()) list_calls(operand, seen, calls);
  calls.push_back(node);
}

Nodes calls_for(Node* result) {
  Nodes calls;
  NodeSet seen;
  list_calls(result, seen, calls);
  return calls;
}

std::optional<double> number_in(const Node* node) {
  return node->type.constant() ? node->type.constant()->number() : std::nullopt;
}

void add_scaled(Terms& sum, const Terms& terms, double factor) {
  for (const Scaled& term : terms) sum.push_back({term.scale * factor, term.node});
}

}  // namespace

Slopes::Slopes(Algebra& algebra, Node* call)
    : algebra_(algebra),
      type_(*call->type.tensor()),
      builder_(call->graph->module->add_graph("slopes"), call->origin) {
  for (size_t i = 0; i < call->operands().size(); ++i) {
    Node* operand = call->operand(i);
    if (operand->is_constant()) {
      operands_.push_back(operand);
      continue;
    }
    Type type = operand->type;
    if (const TensorType* tensor = operand->type.tensor()) {
      // 0-d tensors would promote by other rules than the real ones did.
      const DType dtype = tensor->dtype == DType::Bool ? DType::Bool : type_.dtype;
      type = TensorType::dense(dtype, type_.device, {});
      operand = cast(algebra(operand), dtype).node();
    }
    real_[operands_.emplace_back(builder_.graph->add_parameter("", type))] = {{1, operand}};
  }
  real_[scalars_[{}] = builder_.call(call->primitive(), operands_)] = {{1, call}};
}

Node* Slopes::scalar(const Positions& positions) {
  if (const auto found = scalars_.find(positions); found != scalars_.end()) return found->second;
  Node* lower = scalar({positions.begin(), positions.end() - 1});
  if (lower->type.is(Kind::Zero)) return scalars_[positions] = lower;
  const Seed seed{lower, full(List(), 1, Expr(builder_, lower)).node()};
  const Nodes wrt = {operands_[positions.back()]};
  Node* slope = KTransform().pull_back(builder_, calls_for(lower), {&seed, 1}, wrt)[0];
  // Zeros that no longer read dout, as for relu's second derivative. Which weights then get None
  // and which get zeros depends on the mode.
  if (slope->is_call() && !active_nodes(calls_for(slope), {&seed.dout, 1}).contains(slope)) {
    throw NotCovered("a derivative of " + scalars_[{}]->primitive()->label + " is all zeros",
                     builder_.origin);
  }
  return scalars_[positions] = slope;
}

const Terms& Slopes::real(Node* scalar) {
  if (const auto found = real_.find(scalar); found != real_.end()) return found->second;
  if (const auto number = number_in(scalar)) return real_[scalar] = {{*number}};
  std::optional<Terms> terms = real_arithmetic(scalar);
  return real_[scalar] = terms ? std::move(*terms) : Terms{{1, real_call(scalar)}};
}

// Rules multiply by dout, which is 1 here, and add up equal terms. That is folded away.
std::optional<Terms> Slopes::real_arithmetic(const Node* scalar) {
  const auto operand = [&](size_t i) -> const Terms& { return real(scalar->operand(i)); };
  for (const Node* input : scalar->operands()) {
    const TensorType* type = input->type.tensor();
    if (type && type->dtype != type_.dtype) return std::nullopt;
  }
  Terms sum;
  if (scalar->calls("mul.Tensor") || scalar->calls("mul.Scalar")) {
    const Scaled left = algebra_.factored(operand(0));
    return Terms{algebra_.product(left, algebra_.factored(operand(1)))};
  }
  if (scalar->calls("neg")) {
    add_scaled(sum, operand(0), -1);
    return sum;
  }
  if (scalar->calls("full") && scalar->type.tensor()->dtype == type_.dtype) return operand(1);
  const bool adds = scalar->calls("add.Tensor") || scalar->calls(Op::Accumulate);
  const bool is_plain = scalar->operands().size() == 2 ||
                        (scalar->operands().size() == 3 && number_in(scalar->operand(2)) == 1);
  if (!is_plain || !(adds || scalar->calls("sub.Tensor"))) return std::nullopt;
  add_scaled(sum, operand(0), 1);
  add_scaled(sum, operand(1), adds ? 1 : -1);
  return sum;
}

Node* Slopes::real_call(const Node* scalar) {
  if (!scalar->calls(Family::Elementwise) && !scalar->calls(Op::Number) &&
      !scalar->calls("_to_copy") && !scalar->calls("full")) {
    throw NotCovered("a derivative that is not element-wise", scalar->origin);
  }
  Nodes operands;
  for (Node* input : scalar->operands()) {
    Node* value = input->is_constant() ? input : algebra_.total(real(input));
    if (const TensorType* type = input->type.tensor(); type && value->type.is_number()) {
      value = algebra_.call("full", {Shape(), algebra_(value), type->dtype, None{}, type->device});
    }
    operands.push_back(value);
  }
  return algebra_.call(scalar->primitive(), operands);
}

}  // namespace anf::taylor
