// Operators that only move elements. The gradient of each moves them back.
#include <algorithm>
#include <limits>

#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

// Calls `name` on `leading`, and then on the call's own inputs from position `rest` on.
Expr recall(Bprop& g, std::string_view name, Operands leading, size_t rest,
            const Type& declared = {}) {
  const Builder& builder = g.out.builder();
  Nodes operands;
  for (const Operand& operand : leading) operands.push_back(operand.in(builder).node());
  for (Node* input : g.inputs.subspan(rest)) operands.push_back(input);
  return {builder, builder.call(primitive(name), std::move(operands), declared)};
}

// The part of dout that `view` reads. It has the sizes of the call's input number `part`, which
// the bounds of a slice don't tell if they are known only at run time.
Expr part_of_dout(Bprop& g, std::string_view view, size_t part) {
  const TensorType* known = g.inputs[part]->type.tensor();
  if (!known) return recall(g, view, {g.dout}, 2);
  TensorType type{known->dtype, known->device, known->sizes};
  std::ranges::replace_if(type.sizes, &Size::is_symbolic, kUnknown);
  return recall(g, view, {g.dout}, 2, type);
}

std::vector<Expr> negated(const Expr& numbers) {
  if (numbers.type().is_number()) return {-numbers};
  std::vector<Expr> result = numbers.elements();
  for (Expr& number : result) number = -number;
  return result;
}

// Splits each dimension into (copy, position), and sums over the copies.
Expr repeat_gradient(Bprop& g) {
  const Expr x = g["self"];
  const std::vector<Expr> repeats = g["repeats"].elements();
  const int64_t added = std::ssize(repeats) - x.rank();
  std::vector<Expr> sizes;
  std::vector<int64_t> copies;
  for (int64_t d = 0; d < std::ssize(repeats); ++d) {
    if (!repeats[d].equals(1)) {
      copies.push_back(std::ssize(sizes));
      sizes.push_back(repeats[d]);
    }
    if (d >= added) sizes.push_back(x.size(d - added));
  }
  return sum(reshape(g.dout, sizes), copies);
}

void define_shapes(Registry& rules) {
  rules
      .define({"view", "view_copy", "_unsafe_view", "_reshape_alias", "_reshape_copy", "squeeze",
               "squeeze.dim", "squeeze.dims", "squeeze_copy", "squeeze_copy.dim",
               "squeeze_copy.dims"})
      .wrt("self", [](Bprop& g) { return reshape(g.dout, g["self"].sizes()); });
  rules.define({"unsqueeze", "unsqueeze_copy"}).wrt("self", [](Bprop& g) {
    return g.dout.call("squeeze.dim", {g["dim"]});
  });
  rules.define({"expand", "expand_copy"}).wrt("self", pass_through);
  rules.define("repeat").wrt("self", repeat_gradient);
  rules.define("constant_pad_nd").wrt("self", [](Bprop& g) {
    return g.dout.call("constant_pad_nd", {negated(g["pad"])});
  });
}

void define_orders(Registry& rules) {
  // Each of these is its own adjoint.
  for (const char* name :
       {"t", "t_copy", "transpose.int", "transpose_copy.int", "flip", "tril", "triu"}) {
    rules.define(name).wrt("self", [name](Bprop& g) { return recall(g, name, {g.dout}, 1); });
  }
  rules.define({"permute", "permute_copy"}).wrt("self", [](Bprop& g) {
    const std::vector<int64_t> dims = g["dims"].integers();
    std::vector<int64_t> inverse(dims.size());
    for (int64_t d = 0; d < std::ssize(dims); ++d) inverse[g["self"].wrap(dims[d])] = d;
    return g.dout.call("permute", {inverse});
  });
  rules.define("roll").wrt(
      "self", [](Bprop& g) { return g.dout.call("roll", {negated(g["shifts"]), g["dims"]}); });
  rules.define("rot90").wrt("self",
                            [](Bprop& g) { return g.dout.call("rot90", {-g["k"], g["dims"]}); });
}

// `view` reads a part of a tensor, and `embed` puts such a part among zeros. They are adjoint.
void define_embedding(Registry& rules, const char* view, const char* embed) {
  rules.define(embed).wrt_all({"grad_output", "grad_in"}, [view](Bprop& g) {
    return std::vector(2, part_of_dout(g, view, 0));
  });
}

// `scatter` replaces the part that `view` reads.
void define_replacement(Registry& rules, const char* view, const char* scatter) {
  // The part is copied out first, so that the rest can be blanked in dout's own memory.
  rules.define(scatter)
      .wrt("src", [view](Bprop& g) { return part_of_dout(g, view, 1).call("clone"); })
      .wrt("self", [scatter](Bprop& g) {
        const Expr blank = expand(zeros(List(), g.out), g["src"].sizes());
        return recall(g, scatter, {g.dout, blank}, 2);
      });
}

Rule::Formula embedded_by(const char* embed) {
  return [embed](Bprop& g) { return recall(g, embed, {g.dout, g["self"].sizes()}, 1); };
}

Expr slice_gradient(Bprop& g) {
  const Expr start = g["start"].is_none() ? g.constant(0) : g["start"];
  const Expr end = g["end"].is_none() ? g.constant(std::numeric_limits<int64_t>::max()) : g["end"];
  return g.dout.call("slice_backward", {g["self"].sizes(), g["dim"], start, end, g["step"]});
}

void define_parts(Registry& rules) {
  rules.define({"slice.Tensor", "slice_copy.Tensor"}).wrt("self", slice_gradient);
  define_embedding(rules, "slice.Tensor", "slice_backward");
  define_replacement(rules, "slice.Tensor", "slice_scatter");

  rules.define({"select.int", "select_copy.int"}).wrt("self", embedded_by("select_backward"));
  define_embedding(rules, "select.int", "select_backward");
  define_replacement(rules, "select.int", "select_scatter");

  rules.define({"diagonal", "diagonal_copy"}).wrt("self", embedded_by("diagonal_backward"));
  define_embedding(rules, "diagonal", "diagonal_backward");
  define_replacement(rules, "diagonal", "diagonal_scatter");

  rules.define({"unfold", "unfold_copy"}).wrt("self", embedded_by("unfold_backward"));
  define_embedding(rules, "unfold", "unfold_backward");

  rules.define("diag_embed").wrt("self", [](Bprop& g) {
    return recall(g, "diagonal", {g.dout}, 1);
  });
  rules.define("trace").wrt("self", [](Bprop& g) {
    const Expr x = g["self"];
    const Expr diagonal = expand(g.dout, List{call("num.min", {x.size(0), x.size(1)})});
    return diagonal.call("diagonal_backward", {x.sizes(), 0, 0, 1});
  });
}

// Joins the pieces' gradients, with zeros for those that are absent. If all are, so is the result.
Expr joined(Bprop& g, const char* join) {
  const size_t count = g.out.length();
  Expr any = g.absent();
  for (size_t i = 0; i < count; ++i) {
    const Expr piece = g.dout[i];
    if (piece.is_zero() || !any.type().maybe_zero()) continue;
    any = any.is_zero() ? piece : call("materialize", {any, piece});
  }
  if (any.is_zero()) return any;
  const Expr zero = any.call("new_zeros", {List()});
  std::vector<Expr> pieces;
  for (size_t i = 0; i < count; ++i) {
    Expr piece = g.dout[i];
    if (piece.type().maybe_zero()) {
      const Expr blank = expand(zero, g.out[i].sizes());
      piece = piece.is_zero() ? blank : call("materialize", {piece, blank});
    }
    pieces.push_back(piece);
  }
  return call(join, {pieces, g["dim"]});
}

Expr cat_gradients(Bprop& g) {
  const int64_t dim = g["dim"].integer();
  std::vector<Expr> gradients;
  Expr start = g.constant(0);
  for (const Expr& piece : g["tensors"].elements()) {
    // An empty vector may stand among tensors of any rank, and in any dimension.
    if (piece.rank() == 1 && (g.out.rank() != 1 || piece.size(0).equals(0))) {
      gradients.push_back(zero_gradient(g.dout, piece));
      continue;
    }
    const Expr end = start + piece.size(dim);
    gradients.push_back(slice(g.dout, dim, start, end));
    start = end;
  }
  return g.constant(gradients);
}

Expr stack_gradients(Bprop& g) {
  std::vector<Expr> gradients;
  for (size_t i = 0; i < g["tensors"].length(); ++i) {
    gradients.push_back(g.dout.call("select.int", {g["dim"], static_cast<int64_t>(i)}));
  }
  return g.constant(gradients);
}

void define_pieces(Registry& rules) {
  rules
      .define({"split.Tensor", "split_copy.Tensor", "unsafe_split.Tensor", "split_with_sizes",
               "split_with_sizes_copy", "unsafe_split_with_sizes"})
      .wrt("self", [](Bprop& g) { return joined(g, "cat"); });
  rules.define({"unbind.int", "unbind_copy.int"}).wrt("self", [](Bprop& g) {
    return joined(g, "stack");
  });
  rules.define("cat").wrt("tensors", cat_gradients);
  rules.define("stack").wrt("tensors", stack_gradients);
}

}  // namespace

void define_views(Registry& rules) {
  define_shapes(rules);
  define_orders(rules);
  define_parts(rules);
  define_pieces(rules);
  define_strided(rules);
}

}  // namespace anf::rules
