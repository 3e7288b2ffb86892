#include "transforms/taylor/formulas.h"

#include <numeric>

#include "transforms/rules/terms.h"

namespace anf::taylor {
namespace {

using rules::square;
using rules::unsqueeze;

// A call's operands, by name.
struct Named {
  Expr operator[](const char* name) const {
    return algebra(call->operand(call->primitive()->position(name)));
  }

  Algebra& algebra;
  const Node* call;
};

using Found = std::optional<Expr>;

Found affine_map(const Named& x) {
  if (!x["alpha"].equals(1) || !x["beta"].equals(1)) return std::nullopt;
  return x["mat1"].call("mm", {x["mat2"]}) + x["self"];
}

Found matrix_times_vector(const Named& x) { return x["self"].call("mm", {unsqueeze(x["vec"], 1)}); }

Found batched_product(const Named& x) {
  return sum(unsqueeze(x["self"], 3) * unsqueeze(x["mat2"], 1), {2});
}

// At the origin this has no finite derivative, so reverse mode takes over.
Found euclidean_norm(const Named& x) {
  if (!x["ord"].equals(2) || x["dim"].is_none() || x["dim"].length() == 0) return std::nullopt;
  return sum(square(x["self"]), x["dim"].integers()).call("sqrt");
}

Ints dims_in(const Expr& dims) {
  return dims.type().is(Kind::Tuple) ? dims.integers() : Ints{dims.integer()};
}

// Subtracting the largest keeps exp from overflowing, and changes no derivative.
Expr shifted(const Named& x) {
  return x["self"] - x["self"].call("detach").call("amax", {dims_in(x["dim"]), true});
}

Expr sum_of_exp(const Named& x, const Expr& shifted) {
  return sum(shifted.call("exp"), dims_in(x["dim"]), true);
}

Found log_softmax(const Named& x) {
  const Expr z = shifted(x);
  return z - sum_of_exp(x, z).call("log");
}

Found softmax(const Named& x) { return log_softmax(x).value().call("exp"); }

// It is off by the shift, which has no derivative.
Found logsumexp(const Named& x) {
  return x["dim"].length() == 0 ? Found() : sum_of_exp(x, shifted(x)).call("log");
}

Found layer_norm(const Named& x) {
  Ints dims(x["normalized_shape"].length());
  std::iota(dims.begin(), dims.end(), -std::ssize(dims));
  const Expr centred = x["input"] - x["input"].call("mean.dim", {dims, true});
  Expr y = centred * (square(centred).call("mean.dim", {dims, true}) + x["eps"]).call("rsqrt");
  if (!x["weight"].is_none()) y = y * x["weight"];
  return x["bias"].is_none() ? y : y + x["bias"];
}

Found variance(const Named& x) {
  if (x["dim"].is_none() || x["dim"].length() == 0) return std::nullopt;
  const Ints dims = x["dim"].integers();
  double count = 1;
  for (const int64_t dim : dims) count *= x["self"].size(dim).real();
  count -= x["correction"].is_none() ? 1 : x["correction"].real();
  const Expr centred = x["self"] - x["self"].call("mean.dim", {dims, true});
  return count > 0 ? sum(square(centred), dims) / count : Found();
}

Found deviation(const Named& x) {
  const Found spread = variance(x);
  return spread ? spread->call("sqrt") : spread;
}

// With this threshold, softplus is exact in float64.
Found log_sigmoid(const Named& x) { return -(-x["self"]).call("softplus", {1, 40}); }

Found gated_unit(const Named& x) {
  const int64_t dim = x["dim"].integer();
  const int64_t half = x["self"].size(dim).integer() / 2;
  const Expr gate = rules::slice(x["self"], dim, half, 2 * half).call("sigmoid");
  return rules::slice(x["self"], dim, 0, half) * gate;
}

Found cross_product(const Named& x) {
  const auto turned = [&](const char* name, int64_t by) {
    return x[name].call("roll", {Ints{by}, Ints{x["dim"].integer()}});
  };
  return turned("self", -1) * turned("other", 1) - turned("self", 1) * turned("other", -1);
}

// Halves are multiplied until one factor is left.
Found product_along(const Named& x) {
  const int64_t dim = x["dim"].integer();
  Expr y = x["self"];
  for (int64_t count = y.size(dim).integer(); count > 1; count = (count + 1) / 2) {
    const int64_t half = count / 2;
    const Expr pairs = rules::slice(y, dim, 0, half) * rules::slice(y, dim, half, 2 * half);
    y = count % 2 == 0 ? pairs : call("cat", {List{pairs, rules::slice(y, dim, -1, count)}, dim});
  }
  return y;
}

// The sign of a real determinant has no derivative.
Found sign_of_determinant(const Named& x) {
  return x["A"].call("_linalg_slogdet")[0].call("detach");
}

Found determinant(const Named& x) {
  return sign_of_determinant(x).value() * x["A"].call("_linalg_slogdet")[1].call("exp");
}

struct Recipe {
  Found (*build)(const Named&);
  // The operator's own rule reads its result, and so differs from the formula for a user who holds
  // that result and takes a gradient with respect to it.
  bool rule_reads_result;
};

}  // namespace

Node* formula_of(Algebra& algebra, Node* call) {
  static const std::unordered_map<std::string_view, Recipe> formulas = {
      {"addmm", {affine_map, false}},
      {"mv", {matrix_times_vector, false}},
      {"bmm", {batched_product, false}},
      {"native_layer_norm", {layer_norm, false}},
      {"_linalg_slogdet", {sign_of_determinant, false}},
      {"_linalg_det", {determinant, true}},
      {"linalg_vector_norm", {euclidean_norm, true}},
      {"_softmax", {softmax, true}},
      {"_safe_softmax", {softmax, true}},
      {"var.correction", {variance, false}},
      {"std.correction", {deviation, true}},
      {"log_sigmoid_forward", {log_sigmoid, false}},
      {"glu", {gated_unit, false}},
      {"linalg_cross", {cross_product, false}},
      {"_log_softmax", {log_softmax, true}},
      {"logsumexp", {logsumexp, true}},
      {"prod.dim_int", {product_along, true}},
  };
  const bool is_first_result = call->calls(Op::GetItem) && call->operand(1)->type.integer() == 0;
  const Node* inner = is_first_result ? call->operand(0) : call;
  const auto found = formulas.find(inner->primitive()->name);
  if (found == formulas.end() || (call->pinned && found->second.rule_reads_result)) return nullptr;
  const Origin before = std::exchange(algebra.builder.origin, call->origin);
  Found result;
  try {
    result = found->second.build({algebra, inner});
  } catch (const NotCovered&) {
    result = std::nullopt;  // A dimension or a size is known only at run time.
  }
  algebra.builder.origin = before;
  return result && result->is_tensor() ? result->node() : nullptr;
}

}  // namespace anf::taylor
