#include "transforms/k/adjoint.h"

#include <algorithm>

#include "composite/sensitivity.h"

namespace anf {

void Adjoints::add(const Node* primal, Node* sensitivity) {
  if (!sensitivity->type.is(Kind::Zero)) terms_[primal].push_back(sensitivity);
}

Node* Adjoints::total(const Node* primal) {
  const auto found = terms_.find(primal);
  if (found == terms_.end()) return builder_.zero();
  Nodes& terms = found->second;
  terms = {sum(std::move(terms), primal->type)};
  return terms[0];
}

Node* Adjoints::take(const Node* primal) {
  Node* sum = total(primal);
  terms_.erase(primal);
  return sum;
}

Node* Adjoints::sum(Nodes terms, const Type& type) const {
  // Adding each term as it is computed keeps one running total alive, not all of them.
  std::ranges::stable_sort(terms, {}, [](const Node* node) { return node->origin.order; });
  const auto add_to = [&](Node*& total, Node* term) {
    Builder at_term = builder_;
    if (term->graph == builder_.graph && term->is_call()) at_term.origin = term->origin;
    total = total->type.is(Kind::Zero) ? term : add_sensitivities(at_term, total, term);
  };
  // Reads of a tuple are summed by element, or n of them would cost n * n.
  Nodes elements;
  Node* total = builder_.zero();
  for (Node* term : terms) {
    const auto index = term->calls(Op::Place) ? term->operand(0)->type.integer() : std::nullopt;
    if (index && *index >= 0) {
      elements.resize(type.elements().size(), builder_.zero());
      add_to(elements[*index], term->operand(1));
    } else {
      add_to(total, term);
    }
  }
  if (!elements.empty()) add_to(total, builder_.tuple(std::move(elements)));
  return total;
}

}  // namespace anf
