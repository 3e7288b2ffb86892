#include "opt/view_inverse.h"

#include <algorithm>

#include "ops/aliasing.h"

namespace anf {
namespace {

Expr inverse_permute(const Expr& value, const std::vector<int64_t>& dims) {
  std::vector<int64_t> inverse(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) inverse[value.wrap(dims[i])] = static_cast<int64_t>(i);
  return value.call("permute", {inverse});
}

int64_t extent(const Window& window) {
  Size last = window.offset;
  for (size_t d = 0; d < window.type.sizes.size(); ++d) {
    last = last + (window.type.sizes[d] - 1) * window.type.strides.value()[d];
  }
  return last.constant().value() + 1;
}

}  // namespace

Expr write_through(const Node* view, NodeSpan operands, const Expr& parent, const Expr& value) {
  const Node* call = view_call(view);
  const std::string& name = call->primitive()->name;
  const auto argument = [&](size_t i) { return Expr(parent.builder(), operands[i]); };

  if (name == "alias" || name == "lift_fresh") return value;
  if (name == "detach") return value.call("attach", {parent});
  if (name == "t" || name == "_conj" || name == "_neg_view") return value.call(name);
  if (name == "transpose.int") return value.call(name, {argument(1), argument(2)});
  if (name == "permute") return inverse_permute(value, argument(1).integers());
  if (name == "view_as_complex") return value.call("view_as_real");
  if (name == "view_as_real") {
    return value.call("select.int", {-1, 0}).call("complex", {value.call("select.int", {-1, 1})});
  }
  const bool expands_nothing =
      name == "expand" && are_same(parent.tensor().numel(), value.tensor().numel());
  if (expands_nothing || call->calls(Family::Reshape) || call->calls(Family::Rearrange)) {
    return reshape(value, parent.sizes());
  }
  if (name == "select.int") return parent.call("select_scatter", {value, argument(1), argument(2)});
  if (name == "slice.Tensor") {
    if (std::ranges::equal(view->type.tensor()->sizes, parent.tensor().sizes, are_same))
      return value;
    return parent.call("slice_scatter",
                       {value, argument(1), argument(2), argument(3), argument(4)});
  }
  if (name == "diagonal" || name == "as_strided") {
    return parent.call(name + "_scatter", {value, argument(1), argument(2), argument(3)});
  }
  if (view != call) {
    const int64_t piece = view->operand(1)->type.integer().value();
    if (name == "unbind.int") return parent.call("select_scatter", {value, argument(1), piece});
    Expr start = name == "split.Tensor" ? argument(1) * piece : Operand(0).in(parent.builder());
    for (int64_t i = 0; name == "split_with_sizes" && i < piece; ++i)
      start = start + argument(1)[i];
    const Expr end = start + value.size(argument(2).integer());
    return parent.call("slice_scatter", {value, argument(2), start, end});
  }
  throw Unsupported("a write through the view " + name, parent.builder().origin);
}

Expr write_overlap(const Window& written, const Expr& value, const Window& seen,
                   const Expr& other) {
  const List length = {std::max(extent(written), extent(seen))};
  const auto pass_through_memory = [&](const Expr& part) {
    return zeros(length, part)
        .call("as_strided_scatter",
              {part, written.type.sizes, written.type.strides.value(), written.offset})
        .call("as_strided", {seen.type.sizes, seen.type.strides.value(), seen.offset});
  };
  const Expr is_written = pass_through_memory(cast(full(value.sizes(), 1, value), DType::Bool));
  return where(is_written, pass_through_memory(value), other);
}

}  // namespace anf
