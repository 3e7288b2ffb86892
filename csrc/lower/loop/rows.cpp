// Calls that work along one dimension: softmax, layer norm, running sums and cross products.
#include "lower/loop/tensors.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

// Passes over the operands of one call.
class Passes {
 public:
  Passes(Values& values, const Array& like, int64_t dim) : values_(values), dim_(dim) {
    blank_ = {like.sizes, scalar_of(like.dtype)};
    nest_ = blank_;
    row_ = like.sizes;
    row_[dim] = 1;
    dtype_ = like.dtype;
  }

  int read(const Array& array) { return nest_.add_input(array); }
  int constant(double number) { return nest_.steps.add({Math::Constant, {}, number}); }
  int apply(Math math, int a, int b = 0) { return nest_.steps.add({math, {a, b}}); }

  // These end the pass, so its steps may not be used afterwards.
  void write(int step, const Array& to, Math reduction = Math::Add) {
    nest_.outputs.push_back({step, to, reduction});
    emit(values_.frame(), std::exchange(nest_, blank_));
  }
  Array reduce(Math reduction, int step) {
    Array row = new_row();
    write(step, row, reduction);
    return row;
  }
  Array mean(int step) {
    Array row = new_row();
    nest_.outputs.push_back(
        {step, row, Math::Add, 1 / static_cast<double>(blank_.shape[dim_].hint())});
    emit(values_.frame(), std::exchange(nest_, blank_));
    return row;
  }
  Array new_row() { return values_.scratch(TensorType::dense(dtype_, c10::kCPU, row_)); }

  // As in ATen, the sum is kept in doubles.
  void sum_up(const Array& terms, const Array& out) {
    Frame& frame = values_.frame();
    Shape across = row_;
    across.erase(across.begin() + dim_);
    const Array sum = values_.scratch(TensorType::dense(DType::Double, c10::kCPU, across));
    emit_copy(frame, Array::filled(DType::Double, {}, 0), sum);
    frame.count_work(product_of(out.sizes));
    frame.builder.repeat(frame.value_of(out.sizes[dim_]), [&](ir::Value i) {
      emit_add(frame, select_at(frame, terms, dim_, i), sum);
      emit_copy(frame, sum, select_at(frame, out, dim_, i));
    });
  }

  // Element i of the result is element i + shift of the array, counted round.
  int read_rotated(const Array& array, int64_t shift) {
    const int64_t size = array.sizes[dim_].hint();
    Array rotated = window(values_.frame(), array, dim_, shift, size);
    add_pieces(rotated, window(values_.frame(), array, dim_, shift - size, size));
    return read(rotated);
  }

 private:
  Values& values_;
  int64_t dim_;
  Nest blank_, nest_;
  Shape row_;
  DType dtype_;
};

using Operands = std::vector<Array>;

void softmax(Passes& p, const Operands& x, const Array& out) {
  const Array top = p.reduce(Math::Maximum, p.read(x[0]));
  p.write(p.apply(Math::Exp, p.apply(Math::Sub, p.read(x[0]), p.read(top))), out);
  const Array sum = p.reduce(Math::Add, p.read(out));
  p.write(p.apply(Math::Div, p.read(out), p.read(sum)), out);
}

void log_softmax(Passes& p, const Operands& x, const Array& out) {
  const Array top = p.reduce(Math::Maximum, p.read(x[0]));
  const auto shifted = [&] { return p.apply(Math::Sub, p.read(x[0]), p.read(top)); };
  const Array sum = p.reduce(Math::Add, p.apply(Math::Exp, shifted()));
  p.write(p.apply(Math::Sub, shifted(), p.apply(Math::Log, p.read(sum))), out);
}

// The operands of these two are the gradient, and the result in forward.
void softmax_gradient(Passes& p, const Operands& x, const Array& out) {
  const Array dot = p.reduce(Math::Add, p.apply(Math::Mul, p.read(x[0]), p.read(x[1])));
  p.write(p.apply(Math::Mul, p.read(x[1]), p.apply(Math::Sub, p.read(x[0]), p.read(dot))), out);
}

void log_softmax_gradient(Passes& p, const Operands& x, const Array& out) {
  const Array sum = p.reduce(Math::Add, p.read(x[0]));
  const int share = p.apply(Math::Mul, p.apply(Math::Exp, p.read(x[1])), p.read(sum));
  p.write(p.apply(Math::Sub, p.read(x[0]), share), out);
}

void cross(Passes& p, const Operands& x, const Array& out) {
  const auto term = [&](int64_t i, int64_t j) {
    return p.apply(Math::Mul, p.read_rotated(x[0], i), p.read_rotated(x[1], j));
  };
  p.write(p.apply(Math::Sub, term(1, 2), term(2, 1)), out);
}

void cumsum(Passes& p, const Operands& x, const Array& out) { p.sum_up(x[0], out); }

struct RowFunction {
  std::string_view name;
  size_t tensors;  // `dim` comes after them.
  void (*emit)(Passes&, const Operands&, const Array& out);
};

constexpr RowFunction kRowFunctions[] = {
    {"_softmax", 1, softmax},
    {"_log_softmax", 1, log_softmax},
    {"_softmax_backward_data", 2, softmax_gradient},
    {"_log_softmax_backward_data", 2, log_softmax_gradient},
    {"linalg_cross", 2, cross},
    {"cumsum", 1, cumsum},
};

// Over the last dimension. Its calls have an input, and perhaps a weight and a bias.
class LayerNorm {
 public:
  LayerNorm(Values& values, const Node* call) : values_(values), call_(call) {}

  bool is_covered() const {
    const TensorType* type = operand("input")->type.tensor();
    const auto& shape = operand("normalized_shape")->type.elements();
    if (!type || !type->has_sizes() || type->rank() == 0 || !is_float_or_double(type->dtype) ||
        shape.size() != 1 || !(shape[0].integer() > 0) || type->sizes.back() != shape[0].size()) {
      return false;
    }
    const auto fits = [&](const Node* node) {
      const TensorType* other = node->type.tensor();
      return !other || (other->dtype == type->dtype && !node->type.maybe_zero() &&
                        other->sizes == Shape{type->sizes.back()});
    };
    return fits(operand("weight")) && fits(operand("bias"));
  }

  bool forward() {
    const Value* eps = operand("eps")->type.constant();
    if (!eps || !eps->number()) return false;
    const Array x = values_.plain(operand("input"));
    const std::optional<Array> weight = optional("weight");
    const std::optional<Array> bias = optional("bias");
    Passes p(values_, x, x.rank() - 1);
    const Array mean = p.mean(p.read(x));
    const auto centred = [&] { return p.apply(Math::Sub, p.read(x), p.read(mean)); };
    const int gap = centred();
    const Array scale = p.mean(p.apply(Math::Mul, gap, gap));
    Passes rows(values_, scale, x.rank() - 1);
    const int variance =
        rows.apply(Math::Add, rows.read(scale), rows.constant(eps->number().value()));
    rows.write(rows.apply(Math::Rsqrt, variance), scale);
    const Array out = like(x.sizes, x);
    int y = p.apply(Math::Mul, centred(), p.read(scale));
    if (weight) y = p.apply(Math::Mul, y, p.read(*weight));
    p.write(bias ? p.apply(Math::Add, y, p.read(*bias)) : y, out);
    return define({out, mean, scale}, x.present);
  }

  bool backward() {
    const Array dout = values_.plain(operand("grad_out"));
    const Array x = values_.plain(operand("input"));
    const Array mean = values_.plain(operand("mean"));
    const Array scale = values_.plain(operand("rstd"));
    const std::optional<Array> weight = optional("weight");
    if (dout.sizes != x.sizes || dout.dtype != x.dtype || mean.rank() != x.rank()) return false;
    Passes p(values_, x, x.rank() - 1);
    const auto times = [&](int a, int b) { return p.apply(Math::Mul, a, b); };
    const auto normal = [&] {
      return times(p.apply(Math::Sub, p.read(x), p.read(mean)), p.read(scale));
    };
    const auto slope = [&] { return weight ? times(p.read(dout), p.read(*weight)) : p.read(dout); };
    std::vector<std::optional<Array>> results(3);
    const auto wants = [&](size_t i) { return call_->type.elements().at(i).tensor() != nullptr; };
    if (wants(0)) {
      const Array along = p.mean(times(slope(), normal()));
      const Array level = p.mean(slope());
      const int rest = p.apply(Math::Sub, p.apply(Math::Sub, slope(), p.read(level)),
                               times(normal(), p.read(along)));
      p.write(times(rest, p.read(scale)), results[0].emplace(like(x.sizes, x)));
    }
    if (wants(1))
      p.write(times(p.read(dout), normal()), results[1].emplace(like({x.sizes.back()}, x)));
    if (wants(2)) p.write(p.read(dout), results[2].emplace(like({x.sizes.back()}, x)));
    return define(results, both(dout.present, x.present));
  }

 private:
  const Node* operand(const char* name) const {
    return call_->operand(call_->primitive()->position(name));
  }
  std::optional<Array> optional(const char* name) const {
    return operand(name)->type.tensor() ? std::optional(values_.plain(operand(name)))
                                        : std::nullopt;
  }
  Array like(const Shape& sizes, const Array& x) const {
    return values_.scratch(TensorType::dense(x.dtype, c10::kCPU, sizes));
  }

  bool define(const std::vector<std::optional<Array>>& results, const Presence& present) const {
    Item tuple;
    for (std::optional<Array> result : results) {
      if (result) result->present = present;
      tuple.elements.push_back({std::move(result)});
    }
    values_.define(call_, std::move(tuple));
    return true;
  }

  Values& values_;
  const Node* call_;
};

}  // namespace

bool emit_rows(Values& values, const Node* call) {
  if (call->calls("native_layer_norm") || call->calls("native_layer_norm_backward")) {
    LayerNorm norm(values, call);
    return call->type.is(Kind::Tuple) && norm.is_covered() &&
           (call->calls("native_layer_norm") ? norm.forward() : norm.backward());
  }
  const auto* function = std::ranges::find(kRowFunctions, std::string_view(call->primitive()->name),
                                           &RowFunction::name);
  const TensorType* type = call->type.tensor();
  if (function == std::end(kRowFunctions) || !type || !type->has_sizes() || type->rank() == 0 ||
      !is_float_or_double(type->dtype)) {
    return false;
  }
  const auto dim = wrap_dim(call->operand(function->tensors)->type, type->rank());
  if (!dim || (function->emit == cross && type->sizes[*dim] != 3)) return false;
  Operands operands;
  Presence present;
  for (size_t i = 0; i < function->tensors; ++i) {
    const Array& operand = operands.emplace_back(values.plain(call->operand(i)));
    if (operand.sizes != type->sizes || operand.dtype != type->dtype) return false;
    present = both(present, operand.present);
  }
  Array out = values.output_for(call);
  Passes passes(values, out, *dim);
  function->emit(passes, operands, out);
  out.present = present;
  values.define(call, out);
  return true;
}

}  // namespace anf::vm::loop
