// Calls that work along one dimension: softmax, its gradient, and cross products.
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
  int apply(Math math, int a, int b = 0) { return nest_.steps.add({math, {a, b}}); }

  // These end the pass, so its steps may not be used afterwards.
  void write(int step, const Array& to, Math reduction = Math::Add) {
    nest_.outputs.push_back({step, to, reduction});
    emit(values_.frame(), std::exchange(nest_, blank_));
  }
  Array reduce(Math reduction, int step) {
    Array row = values_.scratch(TensorType::dense(dtype_, c10::kCPU, row_));
    write(step, row, reduction);
    return row;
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
};

}  // namespace

bool emit_rows(Values& values, const Node* call) {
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
