#include "transforms/taylor/rows.h"

#include <algorithm>

#include "ops/control.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "transforms/rules/registry.h"

namespace anf::taylor {
namespace {

constexpr int64_t kMostColumns = 1024;

Nodes elements_of(const Node* tuple) {
  Nodes elements;
  for (size_t i = 0; tuple->calls(Op::Tuple) && i < tuple->operands().size(); ++i) {
    elements.push_back(tuple->operand(i));
  }
  return elements;
}

// The number in every element of a dout.
std::optional<double> uniform_value(const Node* dout) {
  if (dout->type.is(Kind::None)) return 1;
  while (dout->calls("expand") || dout->calls("detach")) dout = dout->operand(0);
  const Value* value = dout->calls("full") ? dout->operand(1)->type.constant() : nullptr;
  return value ? value->number() : std::nullopt;
}

// If each row of a matrix is the same row of an identity, which row that is.
Node* hot_column(const Node* dout) {
  const Shape sizes = sizes_of(dout);
  while (dout->calls("expand") || dout->calls("repeat") || dout->calls("unsqueeze") ||
         dout->calls("clone")) {
    dout = dout->operand(0);
    if (!dout->type.tensor() || sizes_of(dout).empty() || sizes_of(dout).back() != sizes.back()) {
      return nullptr;
    }
  }
  const bool is_row =
      sizes.size() == 2 && dout->calls("select.int") && dout->operand(0)->calls("eye");
  return is_row ? dout->operand(2) : nullptr;
}

// A run reads one number to learn whether the derivatives are finite, which would stall a device.
bool can_be_source(const Node* node) {
  const TensorType* type = node->type.tensor();
  return type && type->rank() > 0 && type->device.is_cpu() && is_float_or_double(type->dtype) &&
         type->sizes[0].is_at_least(1) &&
         columns_of(node, type->sizes[0]).value_or(INT64_MAX) <= kMostColumns;
}

}  // namespace

std::optional<int64_t> columns_of(const Node* node, const Size& rows) {
  const TensorType* type = node->type.tensor();
  if (!type || type->rank() == 0 || !type->has_sizes()) return std::nullopt;
  const std::optional<Size> share = divide_exactly(type->sizes[0], rows);
  if (!share) return std::nullopt;
  const auto count = (*share * product_of(std::span(type->sizes).subspan(1))).constant();
  return count > 0 ? count : std::nullopt;
}

Rows::Rows(Algebra& algebra, const Manager& manager) : algebra_(algebra), manager_(manager) {
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      if (!call->calls(Op::Grad)) continue;
      for (const Node* source : elements_of(call->operand(1))) sources_.insert(source);
    }
  }
  for (Node* call : manager.calls(algebra.builder.graph)) {
    if (call->calls(Op::Grad)) add_request(call);
  }
}

void Rows::add_request(Node* call) {
  Request& request = requests_.emplace_back(Request{call, elements_of(call->operand(1))});
  request.obstacle = call;
  const Nodes ys = elements_of(call->operand(0));
  const Nodes douts = algebra_.builder.items(call->operand(2));
  if (request.sources.empty() || ys.empty() || ys.size() != douts.size()) return;
  for (const Node* source : request.sources) {
    if (!can_be_source(source) || sizes_of(source)[0] != sizes_of(request.sources[0])[0]) return;
  }
  algebra_.builder.origin = call->origin;
  for (size_t i = 0; i < ys.size(); ++i) {
    if (!ys[i]->type.tensor()) return;
    if (const auto value = uniform_value(douts[i])) {
      add_summed(ys[i], *value, request.summed);
      continue;
    }
    if (!douts[i]->type.tensor() || sizes_of(douts[i]) != sizes_of(ys[i])) return;
    if (Node* column = hot_column(douts[i])) {
      request.summed.push_back(
          {1, algebra_(ys[i]).call("select.int", {1, algebra_(column)}).node()});
      continue;
    }
    request.douts.push_back(douts[i]);
    request.summed.push_back({1, (algebra_(ys[i]) * algebra_(douts[i])).node()});
  }
  for (Node* source : request.sources) {
    for (Node* dout : request.douts) {
      if (dependence(dout, source) != Dependence::None) return;
    }
    for (const Scaled& term : request.summed) {
      const Finding& found = find(term.node, source);
      if (found.dependence != Dependence::Coupled) continue;
      request.obstacle = found.obstacle;
      return;
    }
  }
  request.obstacle = nullptr;
  row_wise_[call] = &request;
}

// Looks through the sums over rows that end y, whose gradient is the same in every element.
void Rows::add_summed(Node* y, double scale, Terms& summed) {
  const auto is_like_y = [&](size_t i) {
    const TensorType* type = y->operand(i)->type.tensor();
    return type && type->dtype == y->type.tensor()->dtype && type->has_sizes();
  };
  while (y->calls(Op::Aten) && !sources_.contains(y) && !y->operands().empty() && is_like_y(0)) {
    const auto dims = summed_dims(*y->primitive(), types_of(y->operands()));
    const bool is_scalar = y->type.tensor()->rank() == 0;
    const auto factor = y->calls("mul.Tensor") && y->operand(1)->type.constant()
                            ? y->operand(1)->type.constant()->number()
                            : std::nullopt;
    Node* inner = y->operand(0);
    if (dims && !dims->empty() && dims->front()) {
      Size count = 1;
      for (size_t d = 0; y->calls(Family::Mean) && d < dims->size(); ++d) {
        if ((*dims)[d]) count = count * sizes_of(inner)[d];
      }
      if (count.is_symbolic()) {
        inner = (algebra_(inner) / count).node();
      } else {
        scale /= static_cast<double>(count.constant().value());
      }
    } else if (is_scalar && (y->calls("neg") || factor)) {
      scale *= factor.value_or(-1);
    } else {
      break;
    }
    y = inner;
  }
  summed.push_back({scale, y});
}

const Request* Rows::request_of(const Node* node) const {
  if (!node->calls(Op::GetItem) || !node->operand(1)->type.integer()) return nullptr;
  const auto found = row_wise_.find(node->operand(0));
  return found == row_wise_.end() ? nullptr : found->second;
}

const Link& Rows::link(Node* call) {
  const auto found = links_.find(call);
  return found != links_.end() ? found->second : links_[call] = link_of(algebra_, call);
}

Nodes Rows::gradient_operands(Node* call) const {
  Nodes operands;
  if (const Request* request = request_of(call)) {
    for (const Scaled& term : request->summed) operands.push_back(term.node->current());
    return operands;
  }
  for (size_t i = 0; i < call->operands().size(); ++i) {
    if (Registry::instance().carries(call, i)) operands.push_back(call->operand(i));
  }
  for (const Node* input : call->inputs) {
    const Graph* body = input->as_graph();
    if (!body || !manager_.contains(body)) continue;
    for (Node* variable : manager_.free_variables(body)) operands.push_back(variable->current());
  }
  return operands;
}

Nodes Rows::inputs_of(Node* call) {
  if (request_of(call) || !call->type.tensor()) return gradient_operands(call);
  const Link& found = link(call);
  if (found.sort == Link::Sort::Unknown) return gradient_operands(call);
  Nodes inputs = found.operands;
  inputs.insert(inputs.end(), found.fixed.begin(), found.fixed.end());
  return inputs;
}

Dependence Rows::dependence(Node* node, Node* source) { return find(node, source).dependence; }

const Rows::Finding& Rows::find(Node* node, Node* source) {
  Findings& known = findings_[source];
  known[source] = {Dependence::RowWise};
  Nodes stack = {node};
  // Puts those that haven't been judged on the stack.
  const auto are_known = [&](const Nodes& nodes) {
    const size_t before = stack.size();
    std::ranges::copy_if(nodes, std::back_inserter(stack),
                         [&](const Node* x) { return !known.contains(x); });
    return stack.size() == before;
  };
  const auto depends = [&](const Node* x) { return known.at(x).dependence != Dependence::None; };
  while (!stack.empty()) {
    Node* top = stack.back();
    if (known.contains(top)) {
      stack.pop_back();
      continue;
    }
    const Nodes operands = top->is_call() ? gradient_operands(top) : Nodes();
    if (!are_known(operands)) continue;
    if (std::ranges::none_of(operands, depends)) {
      known[top] = {Dependence::None};
    } else if (are_known(inputs_of(top))) {
      const Finding finding = judge(top, source, known);
      known[top] = finding;
    }
  }
  return known.at(node);
}

// Some operand depends on the source.
Rows::Finding Rows::judge(Node* call, const Node* source, const Findings& known) {
  const auto depends = [&](const Node* x) {
    return known.contains(x) && known.at(x).dependence != Dependence::None;
  };
  const Nodes inputs = inputs_of(call);
  for (const Node* input : inputs) {
    const Finding& earlier = known.at(input);
    if (earlier.dependence != Dependence::Coupled) continue;
    // A list, or several results, is at fault only through the call that reads it.
    return earlier.obstacle->calls(Op::Tuple) ? Finding{Dependence::Coupled, call} : earlier;
  }
  const Finding coupled = {Dependence::Coupled, call};
  const TensorType& model = *source->type.tensor();
  const TensorType* type = call->type.tensor();
  if (!columns_of(call, model.sizes[0]) || type->dtype != model.dtype || !type->device.is_cpu()) {
    return coupled;
  }
  if (const Request* request = request_of(call)) {
    const bool is_same = type->sizes[0] == model.sizes[0];
    return is_same && std::ranges::none_of(request->douts, depends) ? Finding{Dependence::RowWise}
                                                                    : coupled;
  }
  const Link& found = link(call);
  if (found.sort == Link::Sort::Unknown || std::ranges::any_of(found.fixed, depends))
    return coupled;
  const bool broadcasts = found.sort == Link::Sort::Elementwise || found.sort == Link::Sort::Expand;
  for (const Node* operand : found.operands) {
    if (!depends(operand) || found.keeps_order()) continue;
    const Shape& sizes = sizes_of(operand);
    if (sizes[0] != type->sizes[0] || (broadcasts && sizes.size() != type->sizes.size())) {
      return coupled;
    }
  }
  return {Dependence::RowWise};
}

}  // namespace anf::taylor
