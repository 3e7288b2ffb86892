#include "ops/elementwise.h"

#include <algorithm>
#include <bit>
#include <numbers>

namespace anf {

int Steps::add(const Step& step) {
  const auto [entry, is_new] =
      known_.try_emplace({step.math, step.operands, std::bit_cast<uint64_t>(step.constant)},
                         static_cast<int>(list.size()));
  if (is_new) list.push_back(step);
  return entry->second;
}

namespace {

using enum Math;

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

Term apply(Math math, Term a, std::optional<Term> b = {}, std::optional<Term> c = {}) {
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

Term multiply_or_divide(Math math, Term a, Term b) {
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
  const auto from_start = [&] { return x[0] + weight * gap; };
  const auto from_end = [&] { return x[1] - gap * (1.0 - weight); };
  if (const auto known = x.number(2)) return std::abs(*known) < 0.5 ? from_start() : from_end();
  return where(apply(Abs, weight) < 0.5, from_start(), from_end());
}

Term is_infinite(Term x) { return apply(Equal, apply(Abs, x), INFINITY); }
Term truncated(Term x) { return where(x < 0.0, apply(Ceil, x), apply(Floor, x)); }

// It has the divisor's sign.
Term remainder(const Call& x) {
  const Term divisor = x.tensor(1);
  const Term rest = apply(Fmod, x[0], divisor);
  return where(nonzero(rest) * apply(NotEqual, rest < 0.0, divisor < 0.0), rest + divisor, rest);
}

Term logaddexp(const Call& x) {
  const Term correction = apply(Log1p, apply(Exp, -apply(Abs, x[0] - x[1])));
  const Term has_no_gap = is_infinite(x[0]) * apply(Equal, x[0], x[1]);
  return where(has_no_gap, x[0], apply(Maximum, x[0], x[1]) + correction);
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
    add_rounding();
    add_rarer_functions();
    add_logic();
    add_networks();
  }

  std::unordered_map<std::string_view, Formula> formulas;

 private:
  using enum Traits::Gives;
  // The rest of a row: the result's dtype, whether the formula is right for Bools, and its cost.
  struct Sort {
    std::optional<Traits::Gives> gives;
    bool gives_bool = false;
    bool is_expensive = false;
  };
  static constexpr Sort kCheap{Promoted, false, false}, kExpensive{Promoted, false, true};
  static constexpr Sort kComparison{Bool, true, false}, kLogic{Unstated, true, false};
  // These have rules of their own for dtypes, so the host is asked.
  static constexpr Sort kOddCheap{Unstated, false, false}, kOddExpensive{Unstated, false, true};
  // These are of other families, and kernels do their work by the way that they load and store.
  static constexpr Sort kMove{std::nullopt, false, false}, kAnyMove{std::nullopt, true, false};
  using Names = std::initializer_list<std::string_view>;

  void add(Names names, const std::function<Term(const Call&)>& formula, Sort sort = kCheap) {
    const auto emit = [formula](Steps& steps, const Node* call,
                                const std::function<int(size_t)>& operand) {
      return formula({steps, call, operand}).in(steps);
    };
    for (std::string_view name : names)
      formulas[name] = {emit, sort.gives, sort.gives_bool, sort.is_expensive};
  }

  void unary(Names names, Math math, Sort sort = kCheap) {
    add(names, [math](const Call& x) { return apply(math, x.tensor(0)); }, sort);
  }

  void binary(Names names, Math math, Sort sort = kCheap) {
    add(names, [math](const Call& x) { return apply(math, x.tensor(0), x[1]); }, sort);
  }

  void add_arithmetic() {
    add({"add.Tensor", "add.Scalar"}, [](const Call& x) { return x.tensor(0) + x[1] * x[2]; });
    add({"accumulate"}, [](const Call& x) { return x.tensor(0) + x[1]; }, kMove);
    add({"sub.Tensor", "sub.Scalar"}, [](const Call& x) { return x.tensor(0) - x[1] * x[2]; });
    const auto rsub = [](const Call& x) { return x[1] - x.tensor(0) * x[2]; };
    add({"rsub.Scalar"}, rsub);
    add({"rsub.Tensor"}, rsub, kOddCheap);
    add({"mul.Tensor", "mul.Scalar"}, [](const Call& x) { return x.tensor(0) * x[1]; });
    add({"div.Tensor", "div.Scalar"}, [](const Call& x) { return x.tensor(0) / x[1]; });
    binary({"maximum", "clamp_min"}, Maximum);
    binary({"clamp_min.Tensor"}, Maximum, kOddCheap);
    binary({"minimum", "clamp_max"}, Minimum);
    binary({"clamp_max.Tensor"}, Minimum, kOddCheap);
    add({"clamp"}, clamp);
    add({"clamp.Tensor", "hardtanh"}, clamp, kOddCheap);
    add({"pow.Tensor_Scalar"}, power);
    binary({"pow.Tensor_Tensor"}, Pow, kExpensive);
    binary({"pow.Scalar"}, Pow, kOddExpensive);
    add({"addcmul"}, [](const Call& x) { return x[0] + x[3] * x[1] * x[2]; });
    add({"addcdiv"}, [](const Call& x) { return x[0] + x[3] * x[1] / x[2]; });
    add({"lerp.Scalar", "lerp.Tensor"}, lerp, kOddCheap);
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
      unary({name}, math, kExpensive);
    }
  }

  void add_rounding() {
    unary({"round"}, Round, kOddCheap);
    add({"trunc"}, [](const Call& x) { return truncated(x.tensor(0)); }, kOddCheap);
    add({"frac"}, [](const Call& x) { return x[0] - truncated(x.tensor(0)); }, kOddCheap);
    binary({"fmod.Scalar", "fmod.Tensor"}, Fmod, kOddExpensive);
    add({"remainder.Scalar", "remainder.Tensor"}, remainder, kOddExpensive);
  }

  void add_rarer_functions() {
    for (auto [name, math] : {std::pair{"tan", Tan},
                              {"asin", Asin},
                              {"acos", Acos},
                              {"atan", Atan},
                              {"sinh", Sinh},
                              {"cosh", Cosh},
                              {"atanh", Atanh},
                              {"exp2", Exp2},
                              {"log2", Log2},
                              {"log10", Log10},
                              {"erfc", Erfc},
                              {"lgamma", Lgamma}}) {
      unary({name}, math, kOddExpensive);
    }
    binary({"atan2"}, Atan2, kOddExpensive);
    binary({"hypot"}, Hypot, kOddExpensive);
    add({"logaddexp"}, logaddexp, kOddExpensive);
  }

  void add_logic() {
    binary({"lt.Tensor", "lt.Scalar"}, Less, kComparison);
    binary({"le.Tensor", "le.Scalar"}, LessEqual, kComparison);
    binary({"eq.Tensor", "eq.Scalar"}, Equal, kComparison);
    binary({"ne.Tensor", "ne.Scalar"}, NotEqual, kComparison);
    add({"gt.Tensor", "gt.Scalar"}, [](const Call& x) { return x[1] < x.tensor(0); }, kComparison);
    add({"ge.Tensor", "ge.Scalar"}, [](const Call& x) { return x[1] <= x.tensor(0); }, kComparison);
    add({"isnan"}, [](const Call& x) { return apply(NotEqual, x[0], x[0]); }, kLogic);
    add({"isinf"}, [](const Call& x) { return is_infinite(x[0]); }, kLogic);
    add(
        {"logical_not", "bitwise_not"}, [](const Call& x) { return apply(Equal, x[0], 0.0); },
        kLogic);
    add(
        {"logical_and", "bitwise_and.Tensor"},
        [](const Call& x) { return nonzero(x.tensor(0)) * nonzero(x.tensor(1)); }, kLogic);
    add(
        {"logical_or", "bitwise_or.Tensor"},
        [](const Call& x) { return apply(Maximum, nonzero(x.tensor(0)), nonzero(x.tensor(1))); },
        kLogic);
    add({"where.self"}, [](const Call& x) { return where(x[0], x[1], x[2]); },
        {Promoted, true, false});
    add(
        {"masked_fill.Scalar", "masked_fill.Tensor"},
        [](const Call& x) { return where(x[1], x[2], x[0]); }, kOddCheap);
    // Loading converts the dtype, and storing gives the layout. A sum's work is in its store too.
    add({"_to_copy"}, [](const Call& x) { return x[0]; }, kMove);
    add(
        {"clone", "view", "_unsafe_view", "sum", "sum.dim_IntList", "mean", "mean.dim"},
        [](const Call& x) { return x[0]; }, kAnyMove);
    add({"copy", "full", "fill.Scalar", "fill.Tensor"}, [](const Call& x) { return x[1]; }, kMove);
  }

  void add_networks() {
    add({"relu"}, [](const Call& x) { return apply(Maximum, x[0], 0.0); });
    add(
        {"threshold_backward"}, [](const Call& x) { return where(x[1] <= x[2], 0.0, x[0]); },
        kOddCheap);
    add(
        {"leaky_relu"}, [](const Call& x) { return where(0.0 < x[0], x[0], x[0] * x[1]); },
        kOddCheap);
    add(
        {"leaky_relu_backward"}, [](const Call& x) { return where(0.0 < x[1], x[0], x[0] * x[2]); },
        kOddCheap);
    add(
        {"hardtanh_backward"},
        [](const Call& x) { return where(x[1] <= x[2], 0.0, where(x[3] <= x[1], 0.0, x[0])); },
        kOddCheap);
    add({"tanh_backward"}, [](const Call& x) { return x[0] * (1.0 - x[1] * x[1]); });
    add({"sigmoid_backward"}, [](const Call& x) { return x[0] * (1.0 - x[1]) * x[1]; });
    add({"mse_loss_backward"}, mse_loss_backward, kOddCheap);
    formulas["mse_loss_backward"].reads_count = true;
    add({"gelu"}, gelu, kExpensive);
    add({"gelu_backward"}, gelu_backward, kOddExpensive);
    add({"silu"}, [](const Call& x) { return x[0] * apply(Sigmoid, x[0]); }, kExpensive);
    add({"silu_backward"}, silu_backward, kOddExpensive);
    add({"softplus"}, softplus, kExpensive);
    add({"softplus_backward"}, softplus_backward, kOddExpensive);
    add(
        {"log_sigmoid_backward"}, [](const Call& x) { return x[0] * apply(Sigmoid, -x[1]); },
        kOddExpensive);
    add({"elu"}, elu, kOddExpensive);
    add({"elu_backward"}, elu_backward, kOddExpensive);
  }
};

const Formula* formula_named(std::string_view name) {
  static const Table table;
  const auto found = table.formulas.find(name);
  return found == table.formulas.end() ? nullptr : &found->second;
}

}  // namespace

const Formula* find_formula(const Primitive& primitive) { return formula_named(primitive.name); }

std::optional<Traits> elementwise_traits(std::string_view name) {
  const Formula* formula = formula_named(name);
  if (!formula || !formula->gives) return std::nullopt;
  return Traits{Family::Elementwise, *formula->gives};
}

bool is_fusible(const Node* call) {
  if (!call->primitive() || !find_formula(*call->primitive()) || call->calls(Family::Reshape) ||
      call->calls("eq.Tensor") || call->calls("ne.Tensor")) {
    return false;
  }
  const auto suits = [](const Node* node) {
    const TensorType* type = node->type.tensor();
    return !type ||
           (type->has_sizes() && (is_float_or_double(type->dtype) || type->dtype == DType::Bool));
  };
  return suits(call) && std::ranges::all_of(call->operands(), suits);
}

}  // namespace anf
