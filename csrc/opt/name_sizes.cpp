// y: f32[?, 3] = index(x, (mask,))  =>  y: f32[u0, 3] = index(x, (mask,)), bind(y, {u0}, 0)
// zeros((n, 3))                     =>  bind(n, {i0}), zeros(({i0}, 3))
//
// A size that depends on data gets a symbol, so that what follows it can be fused. Only the root's
// calls are named, since a symbol has one value in a run and a body may be run many times.
#include <algorithm>

#include "ir/manager.h"
#include "ops/builder.h"
#include "ops/infer.h"
#include "opt/passes.h"

namespace anf {
namespace {

bool lacks_sizes(const Type& type) {
  const TensorType* tensor = type.tensor();
  return tensor && std::ranges::any_of(tensor->sizes, &Size::is_unknown);
}

// The mask whose count of true elements is this call's one unknown size, or null.
const Node* mask_of(const Node* call) {
  if (call->calls("nonzero")) return call->operand(0);
  if (!call->calls("index.Tensor") || !call->operand(1)->calls(Op::Tuple)) return nullptr;
  Nodes indices(call->operand(1)->operands().begin(), call->operand(1)->operands().end());
  std::erase_if(indices, [](const Node* index) { return !index->type.tensor(); });
  return indices.size() == 1 && indices[0]->type.tensor()->dtype == DType::Bool ? indices[0]
                                                                                : nullptr;
}

class Namer {
 public:
  explicit Namer(Graph* root) : builder_(root) {}

  bool run() {
    Graph* root = builder_.graph;
    const Nodes calls = Manager(root).calls(root);
    const auto is_wanting = [](const Node* call) { return lacks_sizes(call->type); };
    if (std::ranges::none_of(calls, is_wanting) || !root->output->type.is(Kind::Tuple))
      return false;
    for (const Symbol& symbol : symbols_of(root)) next_ = std::max(next_, symbol.number + 1);
    const bool has_token = root->output->calls(Op::After);
    Node* const before = has_token ? root->output->operand(1) : builder_.constant(Token{});
    token_ = before;
    for (Node* call : calls) visit(call);
    if (token_ == before) return false;
    builder_.origin = {.order = INT64_MAX};
    root->output =
        builder_.call(Op::After, {has_token ? root->output->operand(0) : root->output, token_});
    return true;
  }

 private:
  void visit(Node* call) {
    if (!call->primitive() || is_control(call)) return;
    call->type = infer(call);
    const bool can_declare =
        call->calls(Op::Aten) || call->calls(Op::GetItem) || call->calls(Op::ListStack);
    // An absent gradient has no size to read.
    if (!can_declare || !lacks_sizes(call->type) || call->type.maybe_zero()) return;
    builder_.origin = call->origin;
    --builder_.origin.order;
    for (Node*& input : call->inputs) input = name_ints(input->current());
    call->type = infer(call);
    builder_.origin = call->origin;
    if (lacks_sizes(call->type)) name_dimensions(call);
  }

  Node* name_ints(Node* operand) {
    if (operand->calls(Op::Tuple)) {
      Nodes elements(operand->operands().begin(), operand->operands().end());
      for (Node*& element : elements) element = name_ints(element->current());
      return std::ranges::equal(elements, operand->operands()) ? operand : builder_.tuple(elements);
    }
    const Type& type = operand->type;
    if (!type.is(Kind::Int) || type.value() || type.maybe_zero()) return operand;
    Size& size = named_.try_emplace(operand, kUnknown).first->second;
    if (size.is_unknown()) size = bind(operand, None{}, Symbol::Range::AnyInt);
    return builder_.constant(size);
  }

  void name_dimensions(Node* call) {
    const TensorType& type = *call->type.tensor();
    Shape sizes = type.sizes;
    const Node* mask = std::ranges::count(sizes, kUnknown) == 1 ? mask_of(call) : nullptr;
    for (int64_t d = 0; d < type.rank(); ++d) {
      if (!sizes[d].is_unknown()) continue;
      const auto known = named_.find(mask);
      sizes[d] = known != named_.end() ? known->second : bind(call, d, Symbol::Range::AtLeastZero);
      if (mask) named_[mask] = sizes[d];
    }
    TensorType named = TensorType::dense(type.dtype, type.device, sizes);
    if (call->calls("nonzero")) named.strides = {1, sizes[0]};
    // A rewrite might compute it from its own sizes, which only it can tell.
    call->pinned = true;
    call->type = call->declared = named;
  }

  Size bind(Node* value, const Value& dim, Symbol::Range range) {
    const Size size(Symbol{next_++, range});
    Node* binding =
        builder_.call(Op::Bind, {value, builder_.constant(size), builder_.constant(dim)});
    const Builder last(builder_.graph, {.order = INT64_MAX});
    token_ = last.call(Op::After, {token_, binding});
    return size;
  }

  Builder builder_;
  Node* token_ = nullptr;  // Keeps the bindings alive, since a use of a symbol is no edge.
  int next_ = 0;
  std::unordered_map<const Node*, Size> named_;  // An int's value, or a mask's count.
};

}  // namespace

std::vector<Symbol> symbols_of(Graph* root) {
  std::vector<Symbol> symbols;
  for (const Node* parameter : root->parameters) parameter->type.list_symbols(symbols);
  const Manager manager(root);
  for (const Node* call : manager.calls(root)) {
    if (call->calls(Op::Bind)) call->operand(1)->type.list_symbols(symbols);
  }
  return symbols;
}

bool name_sizes(Graph* root) { return Namer(root).run(); }

}  // namespace anf
