// Element-wise calls that make or compare tensors of int64, as the indices of a table are made.
// Each element is computed as a Python int is, so an overflow gives up.
#include <algorithm>

#include "lower/loop/numbers.h"
#include "lower/loop/tensors.h"
#include "lower/loop/walk.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

// Its operands are those of the call that are tensors or numbers, as far as `count`.
struct IntegerFormula {
  std::string_view name;  // Of the operator, without its overload.
  size_t count;
  std::string_view on_numbers;
  bool swaps = false;
};

constexpr IntegerFormula kIntegerFormulas[] = {
    {"add", 2, "num.add"},
    {"sub", 2, "num.sub"},
    {"rsub", 2, "num.sub", true},
    {"mul", 2, "num.mul"},
    {"neg", 1, "num.neg"},
    {"abs", 1, "num.abs"},
    {"remainder", 2, "num.mod"},
    {"floor_divide", 2, "num.floordiv"},
    {"minimum", 2, "num.min"},
    {"maximum", 2, "num.max"},
    {"clamp_min", 2, "num.max"},
    {"clamp_max", 2, "num.min"},
    {"eq", 2, "num.eq"},
    {"ne", 2, "num.ne"},
    {"lt", 2, "num.lt"},
    {"le", 2, "num.le"},
    {"gt", 2, "num.lt", true},
    {"ge", 2, "num.le", true},
    {"where", 3, "num.where"},
    {"_to_copy", 1, "num.int"},
    {"clamp", 3, ""},
};

bool holds_whole_numbers(const Node* node) {
  const TensorType* type = node->type.tensor();
  return type ? type->dtype == DType::Long : node->type.is(Kind::Int) || node->type.is(Kind::None);
}

bool is_covered(const IntegerFormula& formula, const Node* call) {
  const TensorType* result = call->type.tensor();
  if (!result || !result->has_sizes() || call->operands().size() < formula.count) return false;
  const NodeSpan operands = call->operands().first(formula.count);
  const auto fits = [&](const Node* operand) {
    const TensorType* type = operand->type.tensor();
    return !operand->type.maybe_zero() &&
           (!type || (type->has_sizes() && surely_broadcasts(type->sizes, result->sizes)));
  };
  const int alpha = call->primitive()->position("alpha");
  if (!std::ranges::all_of(operands, fits) ||
      (alpha >= 0 && call->operand(alpha)->type.integer() != 1)) {
    return false;
  }
  const bool is_free = formula.name == "_to_copy" || formula.name == "where";  // Its first operand.
  return (result->dtype == DType::Long || (result->dtype == DType::Bool && !is_free)) &&
         std::ranges::all_of(operands.subspan(is_free ? 1 : 0), holds_whole_numbers);
}

// Of ints that are constants, which every dtype holds exactly.
bool emit_range(Values& values, const Node* call) {
  constexpr int64_t kExact = 1 << 24;
  const auto option = [&](const char* name, int64_t otherwise) {
    const int position = call->primitive()->position(name);
    return position < 0 ? otherwise : call->operand(position)->type.integer().value_or(kExact);
  };
  const int64_t start = option("start", 0);
  const int64_t step = option("step", 1);
  const auto is_exact = [](int64_t n) { return -kExact < n && n < kExact; };
  if (!is_exact(start) || !is_exact(step) || !is_exact(option("end", 0))) return false;
  Frame& frame = values.frame();
  const Array out = values.output_for(call);
  const ir::Value next = frame.cell(ir::Scalar::I64);
  ir::store({next}, frame.builder.integer(start));
  each_element(frame, out.sizes, {out}, [&](const ir::Values& at) {
    const ir::Value n = ir::load({ir::Scalar::I64}, {next});
    ir::store({at[0]}, convert(n, scalar_of(out.dtype)));
    ir::store({next}, n + n.like(static_cast<double>(step)));
  });
  values.define(call, out);
  return true;
}

}  // namespace

bool emit_integers(Values& values, const Node* call) {
  if (call->calls("arange") || call->calls("arange.start") || call->calls("arange.start_step"))
    return emit_range(values, call);
  const std::string_view name = call->primitive()->name;
  const auto* formula =
      std::ranges::find(kIntegerFormulas, name.substr(0, name.find('.')), &IntegerFormula::name);
  if (formula == std::end(kIntegerFormulas) || !is_covered(*formula, call)) return false;
  const NodeSpan operands = call->operands().first(formula->count);
  std::vector<Array> arrays;
  for (const Node* operand : operands) {
    if (operand->type.tensor()) arrays.push_back(values.plain(operand));
  }
  const Array out = arrays.emplace_back(values.output_for(call));
  const ir::Scalar scalar = scalar_of(out.dtype);
  each_element(values.frame(), out.sizes, arrays, [&](const ir::Values& at) {
    ir::Values x;
    for (size_t i = 0, n = 0; i < operands.size(); ++i) {
      if (operands[i]->type.is(Kind::None)) continue;
      x.push_back(operands[i]->type.tensor() ? element_at(arrays[n], at[n])
                                             : values.number(operands[i]));
      n += operands[i]->type.tensor() ? 1 : 0;
      if (formula->name == "clamp" && i > 0)
        x = {emit_number(i == 1 ? "num.max" : "num.min", x, scalar)};
    }
    if (formula->swaps) std::ranges::reverse(x);
    ir::store({at.back()},
              formula->name == "clamp" ? x[0] : emit_number(formula->on_numbers, x, scalar));
  });
  values.define(call, out);
  return true;
}

}  // namespace anf::vm::loop
