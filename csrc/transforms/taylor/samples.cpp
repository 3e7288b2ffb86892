#include "transforms/taylor/samples.h"

#include <algorithm>

#include "ops/marks.h"
#include "opt/passes.h"
#include "transforms/taylor/algebra.h"
#include "transforms/vmap/vmap.h"

namespace anf::taylor {
namespace {

constexpr int64_t kMostJacobianRows = 1024;

Node* only_element(const Node* tuple) {
  return tuple->calls(Op::Tuple) && tuple->operands().size() == 1 ? tuple->operand(0) : nullptr;
}

NodeSet computed_from(const Manager& manager, const Node* start) {
  NodeSet found = {start};
  for (const Node* call : manager.calls(start->graph)) {
    const auto is_found = [&](Node* operand) { return found.contains(operand->current()); };
    if (std::ranges::any_of(call->operands(), is_found)) found.insert(call);
  }
  return found;
}

Node* gradient_of(const Builder& builder, Node* y, Node* x) {
  Node* request = builder.call(Op::Grad, {builder.tuple({y}), builder.tuple({x}),
                                          builder.tuple({builder.constant(None{})})});
  return materialize({builder, builder.item(request, 0)}, {builder, x}).node();
}

// A vmap of a jvp or of a gradient, over the rows of an identity  =>  a gradient for each element
Node* jacobian_by_gradients(const Node* batch, const Manager& manager) {
  const Node* value = batch->operand(0);
  const Node* cut = nullptr;
  while (value->calls("clone") || value->calls(Op::Materialize) || value->calls("detach")) {
    if (value->calls("detach")) cut = value;
    value = value->operand(0);
  }
  const Node* request = value->calls(Op::GetItem) ? value->operand(0) : value;
  if (!request->calls(Op::Jvp) && !request->calls(Op::Grad)) return nullptr;
  Node* y = only_element(request->operand(0));
  Node* x = only_element(request->operand(1));
  const Node* direction = only_element(request->operand(2));
  if (!y || !x || !direction || !direction->calls(Op::SampleOf) ||
      direction->operand(2) != batch->operand(2) || !direction->operand(0)->calls("eye") ||
      !x->type.tensor() || !y->type.tensor() || sizes_of(x).size() != 1 || sizes_of(y).size() > 1) {
    return nullptr;
  }
  const int64_t count = y->type.tensor()->numel().constant().value_or(0);
  const NodeSet after_x = computed_from(manager, x);
  const NodeSet after_direction = computed_from(manager, direction);
  const auto is_in_the_way = [&](const Node* call) {
    // Another mark of this level could make y differ from one direction to the next.
    if (is_vmap_mark(call) && call->operand(2) == batch->operand(2)) {
      return call != batch && call != direction;
    }
    // Tangents pass these, and gradients don't.
    const bool differs = !call->primitive() || call->primitive()->label == "no_grad" ||
                         call->calls(Op::Stop) || call->calls(Op::Attach);
    return differs && after_x.contains(call) && !after_direction.contains(call);
  };
  if (count < 1 || count > kMostJacobianRows || after_direction.contains(y) ||
      std::ranges::any_of(manager.calls(batch->graph), is_in_the_way)) {
    return nullptr;
  }
  const Builder builder(batch->graph, request->origin);
  std::vector<Expr> rows;
  for (int64_t i = 0; i < count; ++i) {
    Node* element = sizes_of(y).empty() ? y : Expr(builder, y).call("select.int", {0, i}).node();
    rows.emplace_back(builder, gradient_of(builder, element, x));
  }
  Node* jacobian = sizes_of(y).empty()
                       ? rows[0].node()
                       : call("stack", {rows, request->calls(Op::Jvp) ? 1 : 0}).node();
  if (cut) jacobian = builder.call(cut->primitive(), {jacobian});
  return sizes_of(jacobian) == sizes_of(batch) ? jacobian : nullptr;
}

bool rewrite_one_jacobian(Graph* root) {
  const Manager manager(root);
  for (Node* call : manager.calls(root)) {
    if (!call->calls(Op::BatchOf) || call->pinned) continue;
    call->replacement = jacobian_by_gradients(call, manager);
    if (call->replacement) return true;
  }
  return false;
}

// Each transform makes an alias of its argument to be its source. Where nothing else reads the
// outer alias, a gradient for the inner one is a gradient for it.
Node* outermost_alias(Node* source, const Manager& manager) {
  const auto only_names_it = [&](const Use& use) {
    const auto is_target = [](const Use& x) {
      return x.user && x.user->calls(Op::Grad) && x.position == 2;
    };
    return use.user == source || (use.user && use.user->calls(Op::Tuple) &&
                                  std::ranges::all_of(manager.uses(use.user), is_target));
  };
  while (source->calls("alias") && source->operand(0)->calls("alias") &&
         std::ranges::all_of(manager.uses(source->operand(0)), only_names_it)) {
    source = source->operand(0);
  }
  return source;
}

// Samples are independent, so the gradient of one is its row of the gradient of their sum.
bool move_gradients_out_of_vmaps(Graph* root) {
  const Manager manager(root);
  std::vector<std::pair<Node*, Node*>> replacements;
  NodeMap batches;  // For each source.
  for (Node* request : manager.calls(root)) {
    if (!request->calls(Op::Grad)) continue;
    Node* y = only_element(request->operand(0));
    Node* x = only_element(request->operand(1));
    Node* source = x && y ? outermost_alias(x, manager) : nullptr;
    if (!source || !source->calls("alias") || !source->operand(0)->calls(Op::SampleOf)) continue;
    const Node* sample = source->operand(0);
    const Builder builder(root, request->origin);
    const auto marked = [&](Op mark, Node* value) {
      return builder.call(mark, {value, sample->operand(1), sample->operand(2)});
    };
    Node*& batch = batches[source];
    if (!batch) {
      batch = Builder(root, source->origin).call("alias", {sample->operand(0)});
      batch->pinned = true;
      Node* same = marked(Op::SampleOf, batch);
      same->origin = source->origin;
      replacements.emplace_back(source, same);
    }
    Node* dout = builder.item(request->operand(2), 0);
    const bool is_one = dout->calls("full") && Expr(builder, dout->operand(1)).equals(1);
    if (!is_one && !dout->type.is(Kind::None)) return false;
    for (Node* alias = x; alias != source; alias = alias->operand(0)) alias->pinned = false;
    Node* rows = marked(Op::BatchOf, y);
    Node* gradient = gradient_of(builder, builder.call("sum", {rows}), batch);
    replacements.emplace_back(request, builder.tuple({marked(Op::SampleOf, gradient)}));
  }
  for (const auto& [node, replacement] : replacements) node->replacement = replacement;
  return true;
}

}  // namespace

bool rewrite_sample_hessians(Graph* root) {
  if (Manager(root).graphs().size() > 1) return false;
  optimize(root);
  if (!rewrite_one_jacobian(root)) return false;
  while (rewrite_one_jacobian(root)) {
  }
  optimize(root);
  if (!move_gradients_out_of_vmaps(root)) return false;
  optimize(root);
  while (run_pass("expand_vmaps", expand_vmaps, root)) optimize(root);
  const Manager manager(root);
  return std::ranges::none_of(manager.calls(root), is_mark);
}

}  // namespace anf::taylor
