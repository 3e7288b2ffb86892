// Drops the results and arguments of control calls that nothing reads. A carry that only feeds
// itself goes too, along with the work that updates it.
#include <algorithm>

#include "ops/control.h"
#include "opt/passes.h"

namespace anf {
namespace {

// What the calls of one set of bodies have in common.
struct Signature {
  std::vector<Graph*> bodies;
  std::vector<Nodes> results;  // Of each body.
  bool is_loop = false;
  std::vector<bool> live_results;
  std::vector<bool> live_parameters;
  Nodes sites;  // Those that are live.
};

template <typename T>
void keep(std::vector<T>& items, const std::vector<bool>& live, size_t first = 0) {
  size_t next = first;
  for (size_t i = first; i < items.size(); ++i) {
    if (live[i - first]) items[next++] = items[i];
  }
  items.erase(items.begin() + static_cast<ptrdiff_t>(next), items.end());
}

class Pruner {
 public:
  bool run(Graph* root) {
    const Manager manager(root);
    manager_ = &manager;
    mark(root->output);
    while (!todo_.empty()) {
      Node* node = todo_.back();
      todo_.pop_back();
      visit(node);
    }
    bool changed = false;
    for (Node* read : reads_) {
      const std::vector<bool>& live = signature_of(read->operand(0)).live_results;
      const auto index = read->operand(1)->type.integer().value();
      read->inputs[2] =
          root->module->constant(int64_t{std::count(live.begin(), live.begin() + index, true)});
    }
    for (Signature& signature : signatures_) changed |= shrink(signature);
    return changed;
  }

 private:
  void mark(Node* node) {
    if (const Graph* graph = node->as_graph()) {
      if (live_.insert(node).second) mark(graph->output);
      return;
    }
    if (!manager_->contains(node->graph)) return;
    // Read as a whole, a control call keeps every result.
    if (is_control(node)) {
      Signature& signature = signature_of(node);
      for (size_t i = 0; i < signature.live_results.size(); ++i) mark_result(signature, i);
    }
    enqueue(node);
  }

  void enqueue(Node* node) {
    if (live_.insert(node).second) todo_.push_back(node);
  }

  Signature& signature_of(const Node* call) {
    Signature*& known = by_body_[call->inputs[first_body(call)]->as_graph()];
    if (known) return *known;
    Signature& signature = signatures_.emplace_back(Signature{bodies_of(call)});
    for (Graph* body : signature.bodies) {
      signature.results.push_back(results_of(body));
      by_body_[body] = &signature;
    }
    signature.is_loop = call->calls(Op::Loop);
    signature.live_results.resize(signature.results[0].size());
    signature.live_parameters.resize(passed_by(call).size());
    return signature;
  }

  void mark_result(Signature& signature, size_t i) {
    if (signature.live_results[i]) return;
    signature.live_results[i] = true;
    for (const Nodes& results : signature.results) {
      if (!results[i]->is_constant()) enqueue(results[i]);
    }
    if (signature.is_loop) enqueue(signature.bodies[0]->parameters[i]);
  }

  void visit_parameter(const Node* parameter) {
    const auto found = by_body_.find(parameter->graph);
    if (found == by_body_.end()) return;
    Signature& signature = *found->second;
    const Nodes& all = parameter->graph->parameters;
    const size_t i = std::ranges::find(all, parameter) - all.begin();
    signature.live_parameters[i] = true;
    for (const Node* site : signature.sites) mark(passed_by(site)[i]);
    if (signature.is_loop && i < signature.live_results.size()) mark_result(signature, i);
  }

  void visit(Node* node) {
    if (node->is_parameter()) return visit_parameter(node);
    if (is_control(node)) {
      Signature& signature = signature_of(node);
      signature.sites.push_back(node);
      if (signature.is_loop) mark_result(signature, 0);
      if (chooses_body(node)) mark(node->operand(0));
      for (size_t i = 0; i < signature.live_parameters.size(); ++i) {
        if (signature.live_parameters[i]) mark(passed_by(node)[i]);
      }
      return;
    }
    Node* source = node->calls(Op::GetItem) ? node->operand(0) : nullptr;
    if (source && is_control(source) && manager_->contains(source->graph) &&
        node->operand(1)->type.integer() >= 0) {
      reads_.push_back(node);
      mark_result(signature_of(source), node->operand(1)->type.integer().value());
      return enqueue(source);
    }
    for (Node* input : node->inputs) mark(input);
  }

  static bool shrink(Signature& signature) {
    if (std::ranges::count(signature.live_results, false) == 0 &&
        std::ranges::count(signature.live_parameters, false) == 0) {
      return false;
    }
    for (size_t i = 0; i < signature.bodies.size(); ++i) {
      keep(signature.results[i], signature.live_results);
      set_results(signature.bodies[i], signature.results[i]);
      keep(signature.bodies[i]->parameters, signature.live_parameters);
    }
    for (Node* site : signature.sites) {
      keep(site->inputs, signature.live_parameters, first_argument(site));
      std::vector<Type> types = site->type.elements();
      keep(types, signature.live_results);
      if (site->type.is(Kind::Tuple)) site->type = Type::tuple(std::move(types));
    }
    return true;
  }

  const Manager* manager_ = nullptr;
  std::deque<Signature> signatures_;
  std::unordered_map<const Graph*, Signature*> by_body_;
  NodeSet live_;
  Nodes todo_;
  Nodes reads_;
};

}  // namespace

bool prune_control(Graph* root) { return Pruner().run(root); }

}  // namespace anf
