#include "lower/slow_path.h"

#include <algorithm>

#include "runtime/layout.h"

namespace anf::vm {
namespace {

// What a slow path computes for itself, so that the kernel's path need not.
bool is_left_to_slow_path(const Node* node, const Unit& unit) {
  if (node->calls("full")) return std::ranges::all_of(node->operands(), &Node::is_constant);
  return node->graph == unit.members[0]->graph &&
         (unit.sort == Unit::Sort::Concat || unit.sort == Unit::Sort::Plain) &&
         (node->calls(Op::Tuple) || node->calls(Op::Materialize) || node->calls("new_zeros"));
}

bool is_among(const Nodes& nodes, const Node* node) { return std::ranges::count(nodes, node) > 0; }

}  // namespace

Nodes bases_read_by(const Unit& unit, const Locations& locations) {
  Nodes bases;
  Nodes calls = unit.members;
  for (size_t next = 0; next < calls.size(); ++next) {
    for (Node* operand : calls[next]->operands()) {
      Node* base = locations.stored(operand).base;
      if (base->is_constant() || is_among(calls, base) || is_among(bases, base)) continue;
      (is_left_to_slow_path(base, unit) ? calls : bases).push_back(base);
    }
  }
  return bases;
}

Nodes slow_inputs(const Unit& unit, const KernelCall& work, const Locations& locations) {
  Nodes bases;
  for (const KernelCall::Input& input : work.inputs) {
    Node* base = input.node ? locations.stored(input.node).base : nullptr;
    if (base && base->type.maybe_zero() && !is_among(bases, base)) bases.push_back(base);
  }
  for (Node* base : bases_read_by(unit, locations)) {
    if (!is_among(bases, base)) bases.push_back(base);
  }
  const auto may_be_absent = [](const Node* base) { return base->type.maybe_zero(); };
  return std::ranges::any_of(bases, may_be_absent) ? bases : Nodes();
}

bool can_read_as_zeros(const Node* base, const Unit& unit, const Nodes& others,
                       const Locations& locations) {
  if (unit.sort == Unit::Sort::Concat || !is_addressable(base->type) ||
      !base->type.tensor()->device.is_cpu() || !base->type.tensor()->is_static() ||
      Layout(*base->type.tensor()).bytes > kMaxBlockBytes) {
    return false;
  }
  return std::ranges::all_of(unit.members, [&](const Node* member) {
    int reads = 0;
    bool reads_other = false;
    for (Node* operand : member->operands()) {
      const Node* read = locations.stored(operand).base;
      reads += read == base ? 1 : 0;
      reads_other |= is_among(others, read);
    }
    return reads == 0 || (reads == 1 && member->calls(Op::Accumulate) && !reads_other);
  });
}

}  // namespace anf::vm
