// Gathers and scatter-adds of whole rows, in each of ATen's spellings.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "lower/kernel_call.h"
#include "ops/picks.h"

namespace anf::vm {
namespace {

struct IndexedMatch {
  Indexing indexing;
  Node* indices;
  Node* terms = nullptr;
};

std::optional<IndexedMatch> find_operands(const Node* call) {
  const auto is = [&](size_t i, double number) {
    const Value* value = call->operand(i)->type.constant();
    return value && value->number() == number;
  };
  const PickSpelling* spelling = find_pick_spelling(call->primitive()->name);
  if (!spelling || !spelling->is_plain(is)) return std::nullopt;
  Node* indices = call->operand(spelling->indices());
  if (spelling->indexing == Indexing::Subscripts) {
    if (!indices->calls(Op::Tuple) || indices->graph != call->graph ||
        indices->operands().size() != 1)
      return std::nullopt;
    indices = indices->operand(0);
  }
  return IndexedMatch{spelling->indexing, indices,
                      spelling->adds ? call->operand(spelling->terms()) : nullptr};
}

// Has ATen raise its own error, by the same call on a table of as many rows.
void raise_for(Indexing indexing, bool adds, const Origin& origin, int64_t index, int64_t rows) {
  const at::Tensor table = at::empty({rows});
  const at::Tensor indices = at::full({1}, index, at::kLong);
  const at::Tensor term = at::empty({1});
  try {
    if (indexing == Indexing::Subscripts) table.index({std::optional(indices)});
    if (indexing == Indexing::Slices)
      adds ? table.unsqueeze(1).index_add(0, indices, term.unsqueeze(1))
           : table.index_select(0, indices);
    adds ? table.scatter_add(0, indices, term) : table.gather(0, indices);
  } catch (c10::Error& error) {
    if (origin.file)
      error.add_context((origin.role == Role::Backward ? "in the gradient of " : "at ") +
                        origin.str());
    throw;
  }
}

bool is_zeros(const Node* node) {
  const Value* fill = node->calls("full") ? node->operand(1)->type.constant() : nullptr;
  return node->calls("new_zeros") || (fill && fill->number() == 0);
}

const TensorType* plain_tensor(const Node* node, const Node* call) {
  const TensorType* type = node->type.tensor();
  const bool fits = is_addressable(node->type) && type->device == call->type.tensor()->device;
  return fits && type->rank() > 0 && !type->numel().is_unknown() ? type : nullptr;
}

}  // namespace

std::optional<KernelCall> indexed_call(const Node* call) {
  const std::optional<IndexedMatch> found = find_operands(call);
  if (!found || !call->type.tensor()) return std::nullopt;
  const TensorType* table = plain_tensor(call->operand(0), call);
  const TensorType* indices = plain_tensor(found->indices, call);
  const TensorType* result = plain_tensor(call, call);
  const TensorType* picked = found->terms ? plain_tensor(found->terms, call) : result;
  if (!table || !indices || !result || !picked) return std::nullopt;
  Shape sizes = table->sizes;
  sizes[0] = indices->sizes[0];
  const auto width = product_of(std::span(sizes).subspan(1)).constant();
  const bool is_spread = found->indexing == Indexing::Elements;
  for (int64_t d = 1; d < indices->rank(); ++d) {
    if (indices->sizes[d] != 1 && (*indices->strides)[d] != 0) return std::nullopt;
  }
  // Each task has a table of its own to add to, which must cost less than the terms do. A device
  // has one copy, which ATen may do without, unless it is of zeros.
  const bool is_sparse = found->terms && table->sizes[0].hint() > 2 * sizes[0].hint() &&
                         (table->device.is_cpu() || !is_zeros(call->operand(0)));
  if (!width || is_sparse || indices->dtype != DType::Long ||
      (*indices->strides)[0].constant() < 1 ||
      indices->sizes != (is_spread ? sizes : Shape{sizes[0]}) || picked->sizes != sizes ||
      (table->dtype != DType::Float && table->dtype != DType::Double) ||
      picked->dtype != table->dtype || !table->is_contiguous() || !picked->is_contiguous() ||
      !result->is_contiguous()) {
    return std::nullopt;
  }
  const bool adds = found->terms != nullptr;
  const kernels::Indexed work{
      table->dtype == DType::Float ? kernels::Element::F32 : kernels::Element::F64,
      adds,
      found->indexing == Indexing::Subscripts,
      sizes[0],
      table->sizes[0],
      *width,
      (*indices->strides)[0].at({}),
      std::bind_front(raise_for, found->indexing, adds, call->origin)};
  KernelCall made{
      {.is_symbolic = has_symbols(call), .work = std::make_shared<kernels::Work>(work)},
      {{adds && is_zeros(call->operand(0)) ? nullptr : call->operand(0)}, {found->indices}},
      {{call, result}}};
  if (adds) made.inputs.push_back({found->terms});
  return made;
}

}  // namespace anf::vm
