// Calls that put their operands side by side, each as one kernel.
#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/walk.h"
#include "lower/kernel_call.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm {
namespace {

constexpr size_t kMaxParts = 64;

// A kernels::Concat, with sizes that may have symbols.
struct ConcatMatch {
  struct Part {
    Shape sizes, to, from;
    Size offset;
  };

  kernels::Concat at(SymbolValues values) const {
    kernels::Concat concat{element_bytes, count.at(values)};
    for (const Part& part : parts) {
      concat.parts.push_back({evaluate(part.sizes, values), evaluate(part.to, values),
                              evaluate(part.from, values), part.offset.at(values)});
    }
    return concat;
  }

  int64_t element_bytes = 0;
  Size count;
  std::vector<Part> parts;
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
    if (!is_addressable(part->type) || type->dtype != whole_.dtype || !type->device.is_cpu() ||
        type->rank() != whole_.rank() - (drops_dim_ ? 1 : 0)) {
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

std::optional<ConcatMatch> match_concat(const Node* call) {
  const bool is_list = call->calls(Family::Concat);
  if (!is_list && !call->calls("select_backward") && !call->calls("slice_backward")) return {};
  const TensorType* whole = call->type.tensor();
  if (!is_addressable(call->type) || !whole->device.is_cpu() || !whole->is_contiguous() ||
      whole->rank() == 0 || whole->numel().hint() > kernels::cpu::kMaxWalk) {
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

}  // namespace

bool is_concat(const Node* call) { return match_concat(call).has_value(); }

KernelCall concat_call(const Node* call) {
  ConcatMatch found = match_concat(call).value();
  std::vector<KernelCall::Input> inputs = std::move(found.inputs);
  const auto make = [found](SymbolValues values) {
    return kernels::cpu::prepare(found.at(values));
  };
  return {{make, has_symbols(call)}, std::move(inputs), {{call, call->type.tensor()}}};
}

}  // namespace anf::vm
