// Calls that put their operands side by side, each as one kernel.
#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/walk.h"
#include "lower/kernel_call.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm {
namespace {

constexpr size_t kMaxParts = 64;

struct ConcatMatch : kernels::SymbolicConcat {
  std::vector<KernelCall::Input> inputs;
};

// Builds the parts of a contiguous result along one dimension.
class Parts {
 public:
  Parts(const TensorType& whole, int64_t dim, bool drops_dim)
      : whole_(whole), dim_(dim), drops_dim_(drops_dim) {
    match.element_bytes = static_cast<int64_t>(c10::elementSize(whole.dtype));
    match.count = whole.numel();
  }

  // Returns its length along the dimension, unless it doesn't fit.
  std::optional<Size> add(Node* part, const Size& start, int64_t step = 1) {
    // A kernel runs only if the gradients that it reads are present.
    while (part->calls(Op::Materialize) && part->graph == graph) part = part->operand(0);
    const TensorType* type = part->type.tensor();
    if (!is_addressable(part->type) || type->dtype != whole_.dtype ||
        type->device != whole_.device || type->rank() != whole_.rank() - (drops_dim_ ? 1 : 0)) {
      return std::nullopt;
    }
    const Size length = drops_dim_ ? 1 : type->sizes[dim_];
    Shape sizes = whole_.sizes;
    Shape strides = contiguous_strides(sizes);
    const Size offset = start * strides[dim_];
    if (!start.is_at_least(0) || step < 1 ||
        !sizes[dim_].is_at_least(start + (length - 1) * step + 1) || offset.is_unknown()) {
      return std::nullopt;
    }
    sizes[dim_] = length;
    strides[dim_] = strides[dim_] * (length == 1 ? 1 : step);
    if (drops_dim_) {
      sizes.erase(sizes.begin() + dim_);
      strides.erase(strides.begin() + dim_);
    }
    if (sizes != type->sizes) return std::nullopt;
    const Node* source = part->calls("expand") ? part->operand(0) : part;
    if (!source->calls("new_zeros") || source->graph != graph) {
      match.parts.push_back({std::move(sizes), std::move(strides), *type->strides, offset});
      match.inputs.push_back({part});
    }
    return length;
  }

  const Graph* graph = nullptr;
  ConcatMatch match;

 private:
  const TensorType& whole_;
  int64_t dim_;
  bool drops_dim_;
};

// The sum is one part, and what is added to a slice of it is another.
std::optional<ConcatMatch> match_add_at(const Node* call) {
  const size_t first_step = position_of_how(Op::AddAt) + 2;
  const TensorType* whole = call->type.tensor();
  if (call->operands().size() != first_step + kStepOperands || !is_addressable(call->type) ||
      !call->operand(first_step - 2)->type.is(Kind::None) || !whole->is_contiguous()) {
    return std::nullopt;
  }
  const auto integer = [&](size_t i) { return call->operand(first_step + i)->type.integer(); };
  const auto dim = wrap_dim(call->operand(first_step)->type, whole->rank());
  const bool is_select = call->operand(first_step + 3)->type.is(Kind::None);
  if (!dim || whole->rank() == 0 || !integer(1) || (!is_select && !integer(3))) return std::nullopt;
  Parts sum(*whole, *dim, false);
  Parts term(*whole, *dim, is_select);
  if (sum.add(call->operand(0), 0) != whole->sizes[*dim] ||
      !term.add(call->operand(first_step - 1), from_front(*integer(1), whole->sizes[*dim]),
                integer(3).value_or(1))) {
    return std::nullopt;
  }
  sum.match.parts.emplace_back(term.match.parts[0]).adds = true;
  sum.match.inputs.push_back(term.match.inputs[0]);
  return sum.match;
}

std::optional<ConcatMatch> match_concat(const Node* call) {
  const bool is_list = call->calls(Family::Concat);
  if (!is_list && !call->calls("select_backward") && !call->calls("slice_backward")) return {};
  const TensorType* whole = call->type.tensor();
  if (!is_addressable(call->type) || !whole->is_contiguous() || whole->rank() == 0) {
    return std::nullopt;
  }
  const auto integer = [&](size_t i) { return call->operand(i)->type.integer(); };
  const int64_t dim = integer(is_list ? 1 : 2).value_or(INT64_MAX);
  if (dim < -whole->rank() || dim >= whole->rank()) return std::nullopt;
  const int64_t axis = dim < 0 ? dim + whole->rank() : dim;
  const Size size = whole->sizes[axis];
  Parts parts(*whole, axis, call->calls("stack") || call->calls("select_backward"));
  parts.graph = call->graph;
  if (is_list) {
    const Node* list = call->operand(0);
    if (!list->calls(Op::Tuple) || list->graph != call->graph) return std::nullopt;
    if (list->operands().size() > kMaxParts) return std::nullopt;
    Size start = 0;
    for (Node* part : list->operands()) {
      const std::optional<Size> length = parts.add(part, start);
      if (!length) return std::nullopt;
      start = start + *length;
    }
    return start == size ? std::optional(parts.match) : std::nullopt;
  }
  const Size start = call->operand(3)->type.size();
  const std::optional<int64_t> step = call->calls("slice_backward") ? integer(5) : 1;
  if (!step || !parts.add(call->operand(0), from_front(start, size), *step)) {
    return std::nullopt;
  }
  return parts.match;
}

KernelCall call_for(const Node* call, ConcatMatch found) {
  const kernels::SymbolicConcat& concat = found;
  const auto make = [concat](SymbolValues values) {
    return kernels::cpu::prepare(evaluate(concat, values));
  };
  Recipe recipe{make, has_symbols(call)};
  const DType dtype = call->type.tensor()->dtype;
  if (is_float_or_double(dtype) || !call->type.tensor()->device.is_cpu())
    recipe.work = std::make_shared<kernels::Work>(concat);
  return {std::move(recipe), std::move(found.inputs), {{call, call->type.tensor()}}};
}

}  // namespace

bool is_concat(const Node* call) {
  const std::optional<ConcatMatch> found = match_concat(call);
  if (!found) return false;
  if (call->type.tensor()->device.is_cpu()) return found->count.hint() <= kernels::cpu::kMaxWalk;
  // On a device, each thread tries every part.
  constexpr size_t kFewParts = 8;
  const int64_t bytes = found->element_bytes;
  return found->parts.size() <= kFewParts && bytes >= 2 && bytes <= 8 && !found->count.is_unknown();
}

KernelCall concat_call(const Node* call) { return call_for(call, match_concat(call).value()); }

std::optional<KernelCall> parts_call(const Node* call) {
  std::optional<ConcatMatch> found =
      call->calls(Op::AddAt) ? match_add_at(call) : match_concat(call);
  if (!found) return std::nullopt;
  KernelCall work = call_for(call, std::move(*found));
  return work.recipe.work ? std::optional(std::move(work)) : std::nullopt;
}

}  // namespace anf::vm
