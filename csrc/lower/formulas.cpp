#include "lower/formulas.h"

#include <bit>
#include <numbers>

namespace anf::vm {

int Steps::add(const kernels::Step& step) {
  const auto [entry, is_new] =
      known_.try_emplace({step.math, step.operands, std::bit_cast<uint64_t>(step.constant)},
                         static_cast<int>(list.size()));
  if (is_new) list.push_back(step);
  return entry->second;
}

namespace {

using enum kernels::Math;

// A step or a number, with operators.
struct Term {
  Term(double number) : number(number) {}
  Term(Steps* steps, int step) : steps(steps), step(step) {}

  int in(Steps& region) const { return steps ? step : region.add({Constant, {}, number}); }
  bool is(double other) const { return !steps && number == other; }

  Steps* steps = nullptr;
  int step = 0;
  double number = 0;
};

// The operands of the call being translated.
struct Call {
  Term operator[](size_t i) const {
    const auto known = number(i);
    return known ? Term(*known) : Term(&steps, operand(i));
  }
  std::optional<double> number(size_t i) const {
    const Value* value = node->operand(i)->type.constant();
    return value ? value->number() : std::nullopt;
  }
  bool has(size_t i) const { return !node->operand(i)->type.is(Kind::None); }
  bool says(size_t i, const char* text) const { return node->operand(i)->value == text; }
  // As a step even if it is a number, so that arithmetic on it happens in the region's dtype.
  Term tensor(size_t i) const { return {&steps, operand(i)}; }

  Steps& steps;
  const Node* node;
  const std::function<int(size_t)>& operand;
};

Term apply(kernels::Math math, Term a, std::optional<Term> b = {}, std::optional<Term> c = {}) {
  Steps& steps = *(a.steps ? a.steps : b.value().steps ? b->steps : c.value().steps);
  return {&steps, steps.add({math, {a.in(steps), b ? b->in(steps) : 0, c ? c->in(steps) : 0}})};
}

// Gradients are full of negations, and each would be a pass of its own. So they move out of
// products, until a sum or a number takes them up. That changes no bit but a NaN's sign.
std::optional<Term> negated_in(Term a) {
  if (!a.steps || a.steps->list[a.step].math != Neg) return std::nullopt;
  return Term(a.steps, a.steps->list[a.step].operands[0]);
}

Term operator-(Term a) {
  if (!a.steps) return -a.number;
  const std::optional<Term> inner = negated_in(a);
  return inner ? *inner : apply(Neg, a);
}

Term operator+(Term a, Term b) {
  if (negated_in(b)) return apply(Sub, a, -b);
  return negated_in(a) ? apply(Sub, b, -a) : apply(Add, a, b);
}

Term operator-(Term a, Term b) { return negated_in(b) ? a + -b : apply(Sub, a, b); }

Term multiply_or_divide(kernels::Math math, Term a, Term b) {
  const auto takes_sign = [](Term x) { return !x.steps || negated_in(x); };
  if (!negated_in(a) && !negated_in(b)) return apply(math, a, b);
  if (takes_sign(a) && takes_sign(b)) return apply(math, -a, -b);
  return -(negated_in(a) ? apply(math, -a, b) : apply(math, a, -b));
}

Term operator/(Term a, Term b) { return multiply_or_divide(Div, a, b); }

Term operator<(Term a, Term b) { return apply(Less, a, b); }
Term operator<=(Term a, Term b) { return apply(LessEqual, a, b); }
Term operator*(Term a, Term b) {
  if (a.is(1) || b.is(1)) return a.is(1) ? b : a;
  return a.steps || b.steps ? multiply_or_divide(Mul, a, b) : Term(a.number * b.number);
}
Term where(Term condition, Term a, Term b) { return apply(Where, condition, a, b); }
Term nonzero(Term a) { return apply(NotEqual, a, 0.0); }

Term power(const Call& x) {
  const Term base = x.tensor(0);
  const Term exponent = x[1];
  if (exponent.is(1)) return base;
  if (exponent.is(2)) return base * base;
  if (exponent.is(3)) return base * base * base;
  if (exponent.is(0.5)) return apply(Sqrt, base);
  if (exponent.is(-0.5)) return apply(Rsqrt, base);
  if (exponent.is(-1)) return apply(Reciprocal, base);
  if (exponent.is(-2)) return apply(Reciprocal, base * base);
  return apply(Pow, base, exponent);
}

Term clamp(const Call& x) {
  const Term above = x.has(1) ? apply(Maximum, x.tensor(0), x[1]) : x.tensor(0);
  return x.has(2) ? apply(Minimum, above, x[2]) : above;
}

// Each end is exact.
Term lerp(const Call& x) {
  const Term weight = x.tensor(2);
  const Term gap = x[1] - x[0];
  return where(apply(Abs, weight) < 0.5, x[0] + weight * gap, x[1] - gap * (1.0 - weight));
}

constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Term gelu_tanh(Term x) { return apply(Tanh, kGeluScale * (x + kGeluCubic * (x * x * x))); }
Term gelu_erf(Term x) { return apply(Erf, x * (std::numbers::sqrt2 / 2)); }

Term gelu(const Call& x) {
  return 0.5 * x[0] * (1.0 + (x.says(1, "tanh") ? gelu_tanh(x[0]) : gelu_erf(x[0])));
}

Term gelu_backward(const Call& call) {
  const Term x = call[1];
  if (call.says(2, "tanh")) {
    const Term t = gelu_tanh(x);
    const Term inner_slope = kGeluScale * (1.0 + 3 * kGeluCubic * (x * x));
    return call[0] * (0.5 * (1.0 + t) + 0.5 * x * (1.0 - t * t) * inner_slope);
  }
  const Term density = apply(Exp, x * x * -0.5) * (kGeluScale / 2);
  return call[0] * (0.5 * (1.0 + gelu_erf(x)) + x * density);
}

Term silu_backward(const Call& x) {
  const Term s = apply(Sigmoid, x[1]);
  return x[0] * s * (1.0 + x[1] * (1.0 - s));
}

Term softplus(const Call& x) {
  const Term scaled = x[0] * x[1];
  return where(x[2] < scaled, x[0], apply(Log1p, apply(Exp, scaled)) / x[1]);
}

Term softplus_backward(const Call& x) {
  const Term scaled = x[1] * x[2];
  return where(x[3] < scaled, x[0], x[0] * apply(Sigmoid, scaled));
}

Term elu(const Call& x) {
  return where(x[0] <= 0.0, apply(Expm1, x[0] * x[3]) * (x[1] * x[2]), x[0] * x[2]);
}

// (dout, alpha, scale, input_scale, is_result, the input or the result)
Term elu_backward(const Call& x) {
  const Term floor = x[1] * x[2];
  const Term curve = where(x.tensor(4), x[5] + floor, floor * apply(Exp, x[5] * x[3]));
  return where(x[5] <= 0.0, x[0] * x[3] * curve, x[0] * x[2]);
}

Term mse_loss_backward(const Call& x) {
  const auto count = static_cast<double>(x.node->type.tensor()->numel().constant().value());
  return (x[1] - x[2]) * (x.number(3) == 1 ? 2 / count : 2.0) * x[0];
}

class Table {
 public:
  Table() {
    add_arithmetic();
    add_logic();
    add_networks();
  }

  std::unordered_map<std::string_view, Formula> formulas;

 private:
  enum class Sort : uint8_t { Cheap, Expensive, Logic };
  using Names = std::initializer_list<std::string_view>;

  void add(Names names, const std::function<Term(const Call&)>& formula, Sort sort = Sort::Cheap) {
    const auto emit = [formula](Steps& steps, const Node* call,
                                const std::function<int(size_t)>& operand) {
      return formula({steps, call, operand}).in(steps);
    };
    for (std::string_view name : names)
      formulas[name] = {emit, sort == Sort::Logic, sort == Sort::Expensive};
  }

  void unary(Names names, kernels::Math math, Sort sort = Sort::Cheap) {
    add(names, [math](const Call& x) { return apply(math, x.tensor(0)); }, sort);
  }

  void binary(Names names, kernels::Math math, Sort sort = Sort::Cheap) {
    add(names, [math](const Call& x) { return apply(math, x.tensor(0), x[1]); }, sort);
  }

  void add_arithmetic() {
    add({"add.Tensor", "add.Scalar"}, [](const Call& x) { return x.tensor(0) + x[1] * x[2]; });
    add({"accumulate"}, [](const Call& x) { return x.tensor(0) + x[1]; });
    add({"sub.Tensor", "sub.Scalar"}, [](const Call& x) { return x.tensor(0) - x[1] * x[2]; });
    add({"rsub.Tensor", "rsub.Scalar"}, [](const Call& x) { return x[1] - x.tensor(0) * x[2]; });
    add({"mul.Tensor", "mul.Scalar"}, [](const Call& x) { return x.tensor(0) * x[1]; });
    add({"div.Tensor", "div.Scalar"}, [](const Call& x) { return x.tensor(0) / x[1]; });
    binary({"maximum", "clamp_min", "clamp_min.Tensor"}, Maximum);
    binary({"minimum", "clamp_max", "clamp_max.Tensor"}, Minimum);
    add({"clamp", "clamp.Tensor", "hardtanh"}, clamp);
    add({"pow.Tensor_Scalar"}, power);
    binary({"pow.Tensor_Tensor", "pow.Scalar"}, Pow, Sort::Expensive);
    add({"addcmul"}, [](const Call& x) { return x[0] + x[3] * x[1] * x[2]; });
    add({"addcdiv"}, [](const Call& x) { return x[0] + x[3] * x[1] / x[2]; });
    add({"lerp.Scalar", "lerp.Tensor"}, lerp);
    add({"neg"}, [](const Call& x) { return -x.tensor(0); });
    unary({"abs"}, Abs);
    unary({"sign", "sgn"}, Sign);
    unary({"floor"}, Floor);
    unary({"ceil"}, Ceil);
    unary({"reciprocal"}, Reciprocal);
    for (auto [name, math] : {std::pair{"sqrt", Sqrt},
                              {"rsqrt", Rsqrt},
                              {"exp", Exp},
                              {"expm1", Expm1},
                              {"log", Log},
                              {"log1p", Log1p},
                              {"tanh", Tanh},
                              {"sigmoid", Sigmoid},
                              {"erf", Erf},
                              {"sin", Sin},
                              {"cos", Cos}}) {
      unary({name}, math, Sort::Expensive);
    }
  }

  void add_logic() {
    binary({"lt.Tensor", "lt.Scalar"}, Less, Sort::Logic);
    binary({"le.Tensor", "le.Scalar"}, LessEqual, Sort::Logic);
    binary({"eq.Tensor", "eq.Scalar"}, Equal, Sort::Logic);
    binary({"ne.Tensor", "ne.Scalar"}, NotEqual, Sort::Logic);
    add({"gt.Tensor", "gt.Scalar"}, [](const Call& x) { return x[1] < x.tensor(0); }, Sort::Logic);
    add({"ge.Tensor", "ge.Scalar"}, [](const Call& x) { return x[1] <= x.tensor(0); }, Sort::Logic);
    add({"isnan"}, [](const Call& x) { return apply(NotEqual, x[0], x[0]); }, Sort::Logic);
    add(
        {"logical_not", "bitwise_not"}, [](const Call& x) { return apply(Equal, x[0], 0.0); },
        Sort::Logic);
    add(
        {"logical_and", "bitwise_and.Tensor"},
        [](const Call& x) { return nonzero(x.tensor(0)) * nonzero(x.tensor(1)); }, Sort::Logic);
    add(
        {"logical_or", "bitwise_or.Tensor"},
        [](const Call& x) { return apply(Maximum, nonzero(x.tensor(0)), nonzero(x.tensor(1))); },
        Sort::Logic);
    add({"where.self"}, [](const Call& x) { return where(x[0], x[1], x[2]); }, Sort::Logic);
    add({"masked_fill.Scalar", "masked_fill.Tensor"},
        [](const Call& x) { return where(x[1], x[2], x[0]); });
    // Loading converts the dtype, and storing gives the layout. A sum's work is in its store too.
    add({"_to_copy"}, [](const Call& x) { return x[0]; });
    add(
        {"clone", "view", "_unsafe_view", "sum", "sum.dim_IntList", "mean", "mean.dim"},
        [](const Call& x) { return x[0]; }, Sort::Logic);
    add({"copy", "full", "fill.Scalar", "fill.Tensor"}, [](const Call& x) { return x[1]; });
  }

  void add_networks() {
    add({"relu"}, [](const Call& x) { return apply(Maximum, x[0], 0.0); });
    add({"threshold_backward"}, [](const Call& x) { return where(x[1] <= x[2], 0.0, x[0]); });
    add({"leaky_relu"}, [](const Call& x) { return where(0.0 < x[0], x[0], x[0] * x[1]); });
    add({"leaky_relu_backward"},
        [](const Call& x) { return where(0.0 < x[1], x[0], x[0] * x[2]); });
    add({"hardtanh_backward"},
        [](const Call& x) { return where(x[1] <= x[2], 0.0, where(x[3] <= x[1], 0.0, x[0])); });
    add({"tanh_backward"}, [](const Call& x) { return x[0] * (1.0 - x[1] * x[1]); });
    add({"sigmoid_backward"}, [](const Call& x) { return x[0] * (1.0 - x[1]) * x[1]; });
    add({"mse_loss_backward"}, mse_loss_backward);
    formulas["mse_loss_backward"].reads_count = true;
    add({"gelu"}, gelu, Sort::Expensive);
    add({"gelu_backward"}, gelu_backward, Sort::Expensive);
    add({"silu"}, [](const Call& x) { return x[0] * apply(Sigmoid, x[0]); }, Sort::Expensive);
    add({"silu_backward"}, silu_backward, Sort::Expensive);
    add({"softplus"}, softplus, Sort::Expensive);
    add({"softplus_backward"}, softplus_backward, Sort::Expensive);
    add({"elu"}, elu, Sort::Expensive);
    add({"elu_backward"}, elu_backward, Sort::Expensive);
  }
};

}  // namespace

const Formula* find_formula(const Primitive& primitive) {
  static const Table table;
  const auto found = table.formulas.find(primitive.name);
  return found == table.formulas.end() ? nullptr : &found->second;
}

}  // namespace anf::vm
