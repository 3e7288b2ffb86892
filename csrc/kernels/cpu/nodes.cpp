#include "kernels/cpu/nodes.h"

#include <algorithm>

namespace anf::kernels::cpu {
namespace {

int arity(Math math) {
  if (math == Math::Load || math == Math::Constant) return 0;
  if (math == Math::Where) return 3;
  return math < Math::Add ? 1 : 2;
}

bool is_pairable(Math math) { return math == Math::Add || math == Math::Sub || math == Math::Mul; }

// Arithmetic on tiles is bound by stores, so a value that has one use stays in a register.
void absorb_operand(const Region& region, std::vector<Node>& nodes, size_t step) {
  Node& node = nodes[step];
  const Math second = region.steps[step].math;
  if (node.uses == 0 || !is_pairable(second)) return;
  for (const int side : {0, 1}) {
    Node& operand = nodes[node.operands[side]];
    const Math first = region.steps[node.operands[side]].math;
    if (!is_pairable(first) || operand.pair || operand.uses != 1) continue;
    if (operand.uniform != node.uniform || operand.invariant != node.invariant) continue;
    node.pair = Pair{first, second, side == 1};
    node.operands = {operand.operands[0], operand.operands[1], node.operands[1 - side]};
    operand.uses = 0;
    return;
  }
}

}  // namespace

std::vector<Node> analyse_steps(const Region& region, const Tiling& tiling) {
  std::vector<Node> nodes;
  nodes.reserve(region.steps.size());
  for (const Step& step : region.steps) {
    Node node{.operands = {step.operands.begin(), step.operands.begin() + arity(step.math)},
              .uniform = true,
              .invariant = !tiling.loops.empty()};
    if (step.math == Math::Load) {
      node.uniform = kept_by(step.operands[0], tiling.tile).empty();
      node.invariant &= kept_by(step.operands[0], tiling.loops).empty();
    }
    for (const int operand : node.operands) {
      node.uniform &= nodes[operand].uniform;
      node.invariant &= nodes[operand].invariant;
    }
    nodes.push_back(std::move(node));
  }
  for (const Output& output : region.outputs) ++nodes[output.step].uses;
  for (size_t step = nodes.size(); step-- > 0;) {
    if (nodes[step].uses == 0) continue;
    for (const int operand : nodes[step].operands) ++nodes[operand].uses;
  }
  for (size_t step = 0; step < nodes.size(); ++step) absorb_operand(region, nodes, step);
  return nodes;
}

double estimate_cycles(const Region& region) {
  double cycles = 2 * static_cast<double>(region.outputs.size());
  for (const Step& step : region.steps) {
    const bool is_function = step.math >= Math::Sqrt && step.math <= Math::Cos;
    if (is_function || step.math == Math::Pow) {
      cycles += 12;
    } else if (step.math != Math::Constant) {
      cycles += step.math == Math::Div ? 4 : 1;
    }
  }
  return cycles;
}

}  // namespace anf::kernels::cpu
