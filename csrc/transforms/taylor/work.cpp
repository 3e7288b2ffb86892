#include "transforms/taylor/work.h"

#include <algorithm>

#include "ops/aliasing.h"

namespace anf::taylor {
namespace {

constexpr double kElementWork = 4;  // One element-wise step, on one element.
constexpr double kCallWork = 500;
constexpr double kStepsInRule = 4;  // Of a function that is not a sum, with the adding up.

double elements_in(const Node* node) {
  const TensorType* type = node->type.tensor();
  return type && type->has_sizes() ? static_cast<double>(type->numel().hint()) : 0;
}

// Of one backward pass through the call.
double rule_work(Rows& rows, Node* call) {
  if (!call->type.tensor()) return 0;
  const Link::Sort sort = rows.link(call).sort;
  if (rows.link(call).keeps_order()) return 0;
  if (sort == Link::Sort::Determinant) {
    const Node* matrices = rows.link(call).operands[0];
    const auto depth = static_cast<double>(sizes_of(matrices).back().hint());
    return kCallWork + elements_in(matrices) * depth * kElementWork;
  }
  if (sort != Link::Sort::Elementwise) return work_of(call);
  const bool is_sum = call->calls("add.Tensor") || call->calls("sub.Tensor");
  return is_sum ? 0 : work_of(call) * kStepsInRule;
}

}  // namespace

double work_of(const Node* call) {
  if (!call->calls(Op::Aten) || call->calls("full")) return 0;
  const double read = call->operands().empty() ? 0 : elements_in(call->operand(0));
  // A view is free, but the gradient of a part fills a whole tensor.
  if (view_call(call) && read <= elements_in(call)) return 0;
  if (call->calls("mm") || call->calls("bmm")) {
    const auto depth = static_cast<double>(sizes_of(call->operand(0)).back().hint());
    return kCallWork + elements_in(call) * (depth + kElementWork) + read * kElementWork;
  }
  return kCallWork + std::max(read, elements_in(call)) * kElementWork;
}

// A pass goes back through each call on the way to the sources, and that includes the passes of
// the inner requests. Requests for the gradient of one sum share a pass.
double reverse_work(Rows& rows, std::span<const Request* const> requests) {
  std::map<Nodes, double> passes;
  const auto summed_by = [](const Request& request) {
    Nodes summed;
    for (const Scaled& term : request.summed) summed.push_back(term.node);
    return summed;
  };
  for (const Request* request : requests) {
    const auto depends = [&](Node* node) {
      return std::ranges::any_of(request->sources, [&](Node* source) {
        return node != source && rows.dependence(node, source) != Dependence::None;
      });
    };
    Nodes todo = summed_by(*request);
    NodeSet seen;
    std::map<Nodes, double> inner;
    double work = 0;
    while (!todo.empty()) {
      Node* node = todo.back();
      todo.pop_back();
      if (!seen.insert(node).second || !depends(node)) continue;
      if (const Request* earlier = rows.request_of(node)) {
        inner[summed_by(*earlier)] = passes[summed_by(*earlier)];
      } else {
        work += rule_work(rows, node);
      }
      std::ranges::copy(rows.inputs_of(node), std::back_inserter(todo));
    }
    for (const auto& pass : inner) work += pass.second;
    double& shared = passes[summed_by(*request)];
    shared = std::max(shared, work);
  }
  double total = 0;
  for (const auto& pass : passes) total += pass.second;
  return total;
}

}  // namespace anf::taylor
