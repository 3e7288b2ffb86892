// Matrix products, functions of rows, extremes and attention, which each have a kernel of their
// own.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/walk.h"
#include "lower/kernel_call.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm {
namespace {

using kernels::RowMath;

struct Match {
  KernelMaker make;
  std::vector<KernelCall::Input> inputs;
};

using Triple = std::array<Size, 3>;

struct ProductMatch {
  kernels::SymbolicProduct work;
  std::vector<KernelCall::Input> inputs;
};

const TensorType& tensor_type(const Node* node) { return *node->type.tensor(); }

bool is_number(const Node* node, double number) {
  return node->type.constant() && node->type.constant()->number() == number;
}

// The element type, if every tensor that the call reads is addressable, on the CPU and has it.
std::optional<kernels::Element> common_element(const Node* call) {
  std::optional<DType> dtype;
  for (const Node* operand : call->operands()) {
    if (operand->type.constant() && !operand->type.is(Kind::Zero)) continue;
    if (!is_addressable(operand->type) || !tensor_type(operand).device.is_cpu())
      return std::nullopt;
    if (dtype.value_or(tensor_type(operand).dtype) != tensor_type(operand).dtype)
      return std::nullopt;
    dtype = tensor_type(operand).dtype;
  }
  if (dtype == DType::Float) return kernels::Element::F32;
  return dtype == DType::Double ? std::optional(kernels::Element::F64) : std::nullopt;
}

// Sizes or strides as {batch, row, column}. A vector on the right of a product is one column.
Triple as_batch(Shape values, const Size& missing, bool is_column = false) {
  if (is_column) values.push_back(missing);
  values.insert(values.begin(), 3 - values.size(), missing);
  return {values[0], values[1], values[2]};
}

Triple batch_strides(const TensorType& type, bool is_column = false) {
  Shape strides = type.strides.value();
  for (size_t d = 0; d < strides.size(); ++d) strides[d] = type.sizes[d] == 1 ? 0 : strides[d];
  return as_batch(std::move(strides), 0, is_column);
}

std::optional<ProductMatch> match_product(const Node* call) {
  const auto element = call->calls(Family::Product) ? common_element(call) : std::nullopt;
  if (!element) return std::nullopt;
  const bool has_addend = call->calls("addmm");
  const bool is_column = call->calls("mv");
  if (has_addend && (!is_number(call->operand(3), 1) || !is_number(call->operand(4), 1))) return {};
  // The shape function has checked the operands' ranks only if it gives a result.
  const std::vector<Type> types = types_of(call->operands());
  if (!is_addressable(call->type) ||
      infer_shape(*call->primitive(), types) != call->type.not_zero())
    return {};

  Node* left = call->operand(has_addend ? 1 : 0);
  Node* right = call->operand(has_addend ? 2 : 1);
  Node* addend = has_addend ? call->operand(0) : nullptr;
  const auto [batch, m, n] = as_batch(tensor_type(call).sizes, 1, is_column);
  const Size k = tensor_type(left).sizes.back();
  if (as_batch(tensor_type(right).sizes, 1, is_column) != Triple{batch, k, n} ||
      (addend && !surely_broadcasts(tensor_type(addend).sizes, tensor_type(call).sizes))) {
    return std::nullopt;
  }
  return ProductMatch{{*element, batch, m, n, k, batch_strides(tensor_type(left)),
                       batch_strides(tensor_type(right), is_column),
                       addend ? batch_strides(tensor_type(addend)) : Triple(), has_addend},
                      {{left}, {right}, {addend}}};
}

Recipe recipe_for(const kernels::SymbolicProduct& p) {
  const auto any = [](const Triple& x) { return std::ranges::any_of(x, &Size::is_symbolic); };
  return {
      [p](SymbolValues values) { return kernels::cpu::prepare(evaluate(p, values)); },
      p.batch.is_symbolic() || any({p.m, p.n, p.k}) || any(p.left) || any(p.right) || any(p.addend),
      {},
      std::make_shared<kernels::Work>(p)};
}

// A kernels::Rows, with sizes that may have symbols.
struct RowsMatch : kernels::Rows {
  Size row_count, column_count;
};

// Each input with the number of elements that it must have.
std::optional<Match> checked(const RowsMatch& rows,
                             std::initializer_list<std::pair<Node*, Size>> inputs) {
  Match match{[rows](SymbolValues values) {
    kernels::Rows work = rows;  // NOLINT(*-slicing)
    work.rows = rows.row_count.at(values);
    work.columns = rows.column_count.at(values);
    return kernels::cpu::prepare(work);
  }};
  for (auto [input, count] : inputs) {
    const TensorType* type = input->type.tensor();
    if (type && (!type->is_contiguous() || type->numel() != count)) return std::nullopt;
    match.inputs.push_back({type ? input : nullptr});
  }
  return match;
}

std::optional<Match> match_rows(const Node* call, kernels::Element element) {
  static const std::unordered_map<std::string_view, RowMath> table = {
      {"_softmax", RowMath::Softmax},
      {"_log_softmax", RowMath::LogSoftmax},
      {"_softmax_backward_data", RowMath::SoftmaxBackward},
      {"_log_softmax_backward_data", RowMath::LogSoftmaxBackward},
      {"native_layer_norm", RowMath::LayerNorm},
      {"native_layer_norm_backward", RowMath::LayerNormBackward},
  };
  const auto found = table.find(call->primitive()->name);
  if (found == table.end() || !call->operand(0)->type.tensor()) return std::nullopt;
  const auto named = [&](const char* name) {
    return call->operand(call->primitive()->position(name));
  };
  const TensorType& first = tensor_type(call->operand(0));
  const Type& result = call->type.is(Kind::Tuple) ? call->type.elements()[0] : call->type;
  if (result.is(Kind::Any) || (result.tensor() && !result.tensor()->same_layout(first))) return {};
  const auto is_strided = [](const Type& x) { return x.tensor() && !x.tensor()->is_contiguous(); };
  if (std::ranges::any_of(call->type.elements(), is_strided)) return std::nullopt;

  const Size count = first.numel();
  RowsMatch rows{{found->second, element}};
  if (call->primitive()->position("dim") >= 0) {
    if (wrap_dim(named("dim")->type, first.rank()) != first.rank() - 1) return std::nullopt;
    rows.column_count = first.sizes.back();
  } else {
    const Shape shape = sizes_in(named("normalized_shape")->type).value();
    rows.column_count = product_of(shape);
    if (shape.size() > first.sizes.size() ||
        !std::equal(shape.rbegin(), shape.rend(), first.sizes.rbegin()))
      return {};
  }
  if (!rows.column_count.is_at_least(1)) return std::nullopt;
  rows.row_count = floor_divide(count, rows.column_count);
  switch (rows.math) {
    case RowMath::Softmax:
    case RowMath::LogSoftmax:
      return checked(rows, {{named("self"), count}});
    case RowMath::SoftmaxBackward:
    case RowMath::LogSoftmaxBackward:
      return checked(rows, {{named("grad_output"), count}, {named("output"), count}});
    case RowMath::LayerNorm:
      rows.epsilon = named("eps")->type.constant()->number().value();
      return checked(rows, {{named("input"), count},
                            {named("weight"), rows.column_count},
                            {named("bias"), rows.column_count}});
    case RowMath::LayerNormBackward:
      break;
  }
  return checked(rows, {{named("grad_out"), count},
                        {named("input"), count},
                        {named("mean"), rows.row_count},
                        {named("rstd"), rows.row_count},
                        {named("weight"), rows.column_count}});
}

std::optional<Match> match_extremes(const Node* call, kernels::Element element) {
  const auto dims = searched_dims(*call->primitive(), types_of(call->operands()));
  if (!dims || !is_addressable(call->type) || !tensor_type(call).is_contiguous()) return {};
  const TensorType& self = tensor_type(call->operand(0));
  if (!self.is_contiguous() || !self.numel().is_at_least(1) ||
      self.numel().hint() > kernels::cpu::kMaxWalk)
    return std::nullopt;
  Size outer = 1, length = 1, inner = 1;
  for (size_t d = 0; d < dims->size(); ++d) {
    if ((*dims)[d] && inner != 1) return std::nullopt;
    Size& extent = (*dims)[d] ? length : length != 1 ? inner : outer;
    extent = extent * self.sizes[d];
  }
  const bool is_largest = call->calls(Family::Largest);
  const auto make = [=](SymbolValues values) {
    return kernels::cpu::prepare(kernels::Extremes{element, is_largest, outer.at(values),
                                                   length.at(values), inner.at(values)});
  };
  return Match{make, {{call->operand(0)}}};
}

// With no mask or dropout. Past these sizes, or without wide vectors, ATen's BLAS does as well.
std::optional<Match> match_attention(const Node* call, kernels::Element element) {
  constexpr int64_t kMostKeys = 128, kMostWidth = 128;
  const bool is_backward = call->calls("_scaled_dot_product_flash_attention_for_cpu_backward");
  if (!is_backward && !call->calls("_scaled_dot_product_flash_attention_for_cpu")) return {};
  const auto named = [&](const char* name) {
    return call->operand(call->primitive()->position(name));
  };
  const Value* is_causal = named("is_causal")->type.constant();
  const Value* scale = named("scale")->type.constant();
  if (!is_number(named("dropout_p"), 0) || !named("attn_mask")->type.is(Kind::None) || !is_causal ||
      !scale || !call->type.is(Kind::Tuple)) {
    return std::nullopt;
  }
  const Shape& query = tensor_type(named("query")).sizes;
  if (query.size() != 4 || tensor_type(named("key")).rank() != 4) return std::nullopt;
  const Shape key = {query[0], query[1], tensor_type(named("key")).sizes[2], query[3]};
  const Shape sums = {query[0], query[1], query[2]};
  const bool is_baseline = kernels::cpu::routines().isa == kernels::cpu::Isa::Default;
  const int64_t width = key[3].constant().value_or(INT64_MAX);
  if (key[2].hint() > kMostKeys || width > kMostWidth || is_baseline ||
      !(product_of(query) * key[2]).is_at_least(1))
    return std::nullopt;
  const std::vector<Shape> expected =
      is_backward ? std::vector{query, query, key, key, query, sums, query, key, key}
                  : std::vector{query, key, key, query, sums};

  const NodeSpan inputs = call->operands().first(is_backward ? 6 : 3);
  std::vector<Type> types = types_of(inputs);
  for (const Type& result : call->type.elements()) {
    if (!is_addressable(result) || !result.tensor()->is_dense()) return std::nullopt;
    types.push_back(result);
  }
  std::vector<Shape> strides;
  for (size_t i = 0; i < expected.size(); ++i) {
    const TensorType& type = *types.at(i).tensor();
    strides.push_back(type.strides.value());
    if (type.sizes != expected[i] || type.dtype != types[0].tensor()->dtype ||
        (type.rank() == 4 && strides[i][3] != 1)) {
      return std::nullopt;
    }
  }
  const bool hides_later = is_causal->number() != 0;
  const double factor = scale->number().value_or(1 / std::sqrt(width));
  Match match{[=](SymbolValues values) {
    kernels::Attention work{element,
                            is_backward,
                            hides_later,
                            key[0].at(values),
                            key[1].at(values),
                            query[2].at(values),
                            key[2].at(values),
                            width,
                            factor};
    for (const Shape& x : strides)
      work.strides.push_back({x[0].at(values), x[1].at(values), x[2].at(values)});
    return kernels::cpu::prepare(work);
  }};
  for (Node* input : inputs) match.inputs.push_back({input});
  return match;
}

std::optional<Match> match(const Node* call) {
  const auto element = call->calls(Op::Aten) ? common_element(call) : std::nullopt;
  if (!element) return std::nullopt;
  if (auto extremes = match_extremes(call, *element)) return extremes;
  if (auto attention = match_attention(call, *element)) return attention;
  return match_rows(call, *element);
}

}  // namespace

bool has_symbols(const Node* call) {
  std::vector<Symbol> symbols;
  call->type.list_symbols(symbols);
  for (const Node* operand : call->operands()) operand->type.list_symbols(symbols);
  return !symbols.empty();
}

bool has_library_kernel(const Node* call) { return match_product(call) || match(call); }

bool can_add_in_product(const Node* sum, size_t side) {
  if (!sum->calls(Op::Accumulate) && !(sum->calls("add.Tensor") && is_number(sum->operand(2), 1))) {
    return false;
  }
  const Node* product = sum->operand(side);
  const Type& addend = sum->operand(1 - side)->type;
  if (!product->calls("mm") || !is_addressable(sum->type) || !is_addressable(addend)) return false;
  const TensorType& result = tensor_type(sum);
  return has_library_kernel(product) && tensor_type(product).same_layout(result) &&
         addend.tensor()->dtype == result.dtype && addend.tensor()->device == result.device &&
         surely_broadcasts(addend.tensor()->sizes, result.sizes);
}

KernelCall library_call(const Node* call, const Nodes& outputs) {
  if (std::optional<ProductMatch> product = match_product(call)) {
    const Node* result = outputs[0];
    if (result != call) {
      Node* addend = result->operand(result->operand(0) == call ? 1 : 0);
      product->work.addend = batch_strides(tensor_type(addend));
      product->work.has_addend = true;
      product->inputs[2] = {addend, true};
    }
    std::vector<KernelCall::Input> inputs = std::move(product->inputs);
    return {recipe_for(product->work),
            std::move(inputs),
            {{result, result->type.tensor(), result != call}}};
  }
  Match found = match(call).value();
  KernelCall work{{std::move(found.make), has_symbols(call)}, std::move(found.inputs)};
  if (!call->type.is(Kind::Tuple)) {
    const bool is_softmax = call->primitive()->name.ends_with("softmax");
    work.inputs[0].can_overwrite = is_softmax;
    work.outputs = {{call, call->type.tensor(), is_softmax}};
    return work;
  }
  const bool skips_unread = call->calls("native_layer_norm_backward");
  for (const Type& result : call->type.elements()) {
    work.outputs.push_back({nullptr, skips_unread ? nullptr : result.tensor()});
  }
  for (const Node* read : outputs) {
    work.outputs[read->operand(1)->type.integer().value()] = {read, read->type.tensor()};
  }
  return work;
}

}  // namespace anf::vm
