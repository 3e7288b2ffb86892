#include "transforms/k/adjoint.h"

#include <algorithm>

#include "composite/sensitivity.h"

namespace anf {

void Adjoints::credit(const Node* primal, Node* sensitivity) {
  if (!sensitivity->type.is(Kind::Zero)) adjoints_[primal].credits.push_back(sensitivity);
}

Node* Adjoints::total(const Node* primal) {
  const auto found = adjoints_.find(primal);
  if (found == adjoints_.end()) return builder_.zero();
  Nodes& credits = found->second.credits;
  credits = {sum(std::move(credits), primal->type)};
  return credits[0];
}

Node* Adjoints::take(const Node* primal) {
  Node* sum = total(primal);
  adjoints_.erase(primal);
  return sum;
}

Node* Adjoints::sum(Nodes credits, const Type& type) const {
  // Adding each credit as it is computed keeps one running total alive, not all of them.
  std::ranges::stable_sort(credits, {}, [](const Node* node) { return node->origin.order; });
  const auto add = [&](Node*& total, Node* credit) {
    Builder at_credit = builder_;
    if (credit->graph == builder_.graph && credit->is_call()) at_credit.origin = credit->origin;
    total = total->type.is(Kind::Zero) ? credit : add_sensitivities(at_credit, total, credit);
  };
  // Reads of a tuple are summed by element, or n of them would cost n * n.
  Nodes elements;
  Node* total = builder_.zero();
  for (Node* credit : credits) {
    const auto index = credit->calls(Op::Place) ? credit->operand(0)->type.integer() : std::nullopt;
    if (index && *index >= 0) {
      elements.resize(type.elements().size(), builder_.zero());
      add(elements[*index], credit->operand(1));
    } else {
      add(total, credit);
    }
  }
  if (!elements.empty()) add(total, builder_.tuple(std::move(elements)));
  return total;
}

Node* Adjoints::hole(const Node* primal) {
  Node*& hole = adjoints_[primal].hole;
  if (!hole) {
    hole = builder_.graph->module->add_hole(primal->type.sensitivity());
    with_holes_.push_back(primal);
  }
  return hole;
}

void Adjoints::patch() {
  for (const Node* primal : with_holes_) adjoints_[primal].hole->replacement = total(primal);
  with_holes_.clear();
}

}  // namespace anf
