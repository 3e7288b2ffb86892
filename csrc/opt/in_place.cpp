// Turns the change of a part into write_at or add_at, which ops/updates.h describes.
//
// select_scatter(a, v, dim, i)                      =>  write_at(a, none, v, dim, i, none, none)
// accumulate(a, select_backward(d, sizes, dim, i))  =>  add_at(a, sizes, none, d, dim, i, ...)
// accumulate(a, index_add(zeros(sizes), dim, i, d)) =>  add_at(a, sizes, "index_add", dim, i, d, 1)
//
// The same goes for slices and for the other ways to index. A part of a part takes one more step,
// so that nothing between the two is copied.
#include <algorithm>

#include "ops/expr.h"
#include "ops/updates.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

// The call's operands from `first` on, as a step.
Nodes step_from(const Builder& builder, const Node* call, size_t first) {
  Nodes step;
  for (size_t i = first; i < call->operands().size(); ++i) step.push_back(call->operand(i));
  step.resize(kStepOperands, builder.constant(None{}));
  return step;
}

void append(Nodes& nodes, NodeSpan more) { nodes.insert(nodes.end(), more.begin(), more.end()); }

// `how` and its operands, for a call whose first operand is the old part.
Nodes change_by(const Builder& builder, const Node* call) {
  Nodes change = {builder.constant(call->primitive()->name)};
  append(change, call->operands().subspan(1));
  return change;
}

// Whether `view` reads the very part that `scatter` replaces.
bool is_replaced_by(const Builder& builder, const Node* view, const Node* scatter) {
  const auto same = [](const Node* a, const Node* b) {
    return a == b || (a->is_constant() && b->is_constant() && a->value == b->value);
  };
  return takes_part(view) && view->operand(0) == scatter->operand(0) &&
         std::ranges::equal(step_from(builder, view, 1), step_from(builder, scatter, 2), same);
}

// `how` and what follows it, for a scatter of a select or a slice.
Nodes change_in(const Builder& builder, const Node* scatter) {
  Node* part = scatter->operand(1);
  const Nodes step = step_from(builder, scatter, 2);
  const auto with_step = [&](Nodes change) {
    append(change, step);
    return change;
  };
  const auto fill = [&](Node* value) {
    return with_step({builder.constant(std::string("fill.Scalar")), value});
  };
  if (part->calls(Op::WriteAt) && is_replaced_by(builder, part->operand(0), scatter)) {
    const auto* how = part->operand(1)->value.as<std::string>();
    const ptrdiff_t count = how ? std::ssize(primitive(*how)->arguments) : 2;
    Nodes change(part->operands().begin() + 1, part->operands().end());
    change.insert(change.begin() + count, step.begin(), step.end());
    return change;
  }
  if (part->calls(Op::Aten) && part->primitive()->traits.in_place &&
      is_replaced_by(builder, part->operand(0), scatter)) {
    return with_step(change_by(builder, part));
  }
  // The write itself broadcasts and casts, so a value that is made only for it isn't needed.
  const TensorType* type = part->type.tensor();
  if (type && type->dtype == scatter->type.tensor()->dtype) {
    if (part->calls("copy") || part->calls("fill.Scalar")) {
      return with_step(change_by(builder, part));
    }
    const Node* stored = part->calls("expand") ? part->operand(0) : part;
    if (stored->calls("full")) return fill(stored->operand(1));
  }
  return with_step({builder.constant(None{}), part});
}

bool is_plain_sum(const Builder& builder, const Node* call) {
  if (call->calls(Op::Accumulate)) return true;
  if (!call->calls("add.Tensor") || !Expr(builder, call->operand(2)).equals(1)) return false;
  // Unlike accumulate, `add` may broadcast, promote, or be absorbed by a zero.
  const TensorType* sum = call->type.tensor();
  const auto is_like_sum = [&](const Node* term) {
    const TensorType* type = term->type.tensor();
    return type && type->sizes == sum->sizes && type->dtype == sum->dtype;
  };
  return sum && sum->has_sizes() && !call->type.maybe_zero() && is_like_sum(call->operand(0)) &&
         is_like_sum(call->operand(1));
}

// Whether a gradient is worth adding element by element. One that reaches much of its tensor is
// better left whole, for a kernel to add. The terms are then summed in another order, which a
// narrow dtype would show.
bool is_sparse(const Node* gradient, const Node* values) {
  const TensorType* whole = gradient->type.tensor();
  const TensorType* part = values->type.tensor();
  if (!whole || !part || !is_float_or_double(whole->dtype)) return false;
  return gradient->origin.role == Role::Backward &&
         (!whole->has_sizes() || !part->has_sizes() || !whole->is_static() ||
          part->numel().hint() <= whole->numel().hint() / 2);
}

// A term of a sum that is zero outside some part.
struct Addend {
  Node* sizes = nullptr;  // Null if it is no such term.
  Nodes change;
};

Addend embedding_addend(const Builder& builder, const Node* gradient) {
  const auto operand = [&](size_t i) { return Expr(builder, gradient->operand(i)); };
  const Value* scales = operand(4).type().constant();
  if (!scales || *scales != false || !is_sparse(gradient, gradient->operand(0))) return {};
  Expr rows = operand(0);
  Expr indices = operand(1);
  const Expr width = rows.size(-1);
  if (!operand(3).equals(-1)) {
    rows = where(eq(indices, operand(3)).call("unsqueeze", {-1}), 0, rows);
  }
  if (indices.rank() != 1) {
    rows = reshape(rows, List{indices.numel(), width});
    indices = reshape(indices, List{indices.numel()});
  }
  return {builder.tuple({operand(2).node(), width.node()}),
          {builder.constant(std::string("index_add")), builder.constant(0), indices.node(),
           rows.node(), builder.constant(1)}};
}

// The gradient of a gather.
Addend scattered_addend(const Builder& builder, const Node* term) {
  if (term->calls("embedding_dense_backward")) return embedding_addend(builder, term);
  if (!term->calls(Op::Aten) || !term->primitive()->traits.in_place) return {};
  const int flag = term->primitive()->position("accumulate");
  const Value* accumulates = flag < 0 ? nullptr : term->operand(flag)->type.constant();
  if (!scatter_traits(*term->primitive()).adds && (!accumulates || *accumulates != true)) return {};
  const Node* blank = term->operand(0);
  if (!blank->calls("full") || !Expr(builder, blank->operand(1)).equals(0)) return {};
  const auto is_tensor = [](const Node* x) { return x->type.is(Kind::Tensor); };
  const Node* values = *std::find_if(term->operands().rbegin(), term->operands().rend(), is_tensor);
  return is_sparse(term, values) ? Addend{blank->operand(0), change_by(builder, term)} : Addend{};
}

Addend addend_in(const Builder& builder, Node* term) {
  Node* sizes = nullptr;
  Nodes steps;
  for (; term->calls("select_backward") || term->calls("slice_backward"); term = term->operand(0)) {
    if (!sizes) sizes = term->operand(1);
    append(steps, step_from(builder, term, 2));
  }
  Addend addend = scattered_addend(builder, term);
  if (!sizes) return addend;
  if (!addend.sizes) addend.change = {builder.constant(None{}), term};
  append(addend.change, steps);
  return {sizes, std::move(addend.change)};
}

}  // namespace

Node* write_parts_in_place(const Builder& builder, Node* call) {
  if (!replaces_part(call) || !call->type.tensor()) return nullptr;
  Nodes operands = {call->operand(0)};
  append(operands, change_in(builder, call));
  return builder.call(Op::WriteAt, std::move(operands), call->type);
}

Node* add_parts_in_place(const Builder& builder, Node* call) {
  if (!is_plain_sum(builder, call)) return nullptr;
  for (const size_t side : {1, 0}) {
    const Addend addend = addend_in(builder, call->operand(side));
    if (!addend.sizes) continue;
    Nodes operands = {call->operand(1 - side), addend.sizes};
    append(operands, addend.change);
    const Type sum = call->type.sensitivity();
    return builder.call(Op::AddAt, operands, call->type.maybe_zero() ? sum : sum.not_zero());
  }
  return nullptr;
}

}  // namespace anf
