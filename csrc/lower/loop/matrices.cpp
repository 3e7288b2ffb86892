#include "lower/loop/matrices.h"

#include <unordered_map>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {
namespace {

using Matrix = std::vector<ir::Values>;  // Its rows.

constexpr int64_t kMaxOrder = 8;

Matrix transpose(const Matrix& a) {
  Matrix flipped(a[0].size(), ir::Values(a.size()));
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < a[0].size(); ++j) flipped[j][i] = a[i][j];
  }
  return flipped;
}

Matrix transpose_if(bool flips, const Matrix& a) { return flips ? transpose(a) : a; }

ir::Value minus_product(ir::Value sum, ir::Value a, ir::Value b) {
  return ir::apply(ir::Op::Fma, {-a, b, sum});
}

// x with a x = b, where only one triangle of a is read.
Matrix solve_triangle(const Matrix& a, Matrix b, bool is_upper, bool has_unit_diagonal) {
  const size_t n = a.size();
  const auto nth = [&](size_t i) { return is_upper ? n - 1 - i : i; };
  for (size_t i = 0; i < n; ++i) {
    for (size_t column = 0; column < b[0].size(); ++column) {
      ir::Value& x = b[nth(i)][column];
      for (size_t j = 0; j < i; ++j) x = minus_product(x, a[nth(i)][nth(j)], b[nth(j)][column]);
      if (!has_unit_diagonal) x = x / a[nth(i)][nth(i)];
    }
  }
  return b;
}

// P a = L U, as LAPACK packs it. Row i was swapped with row pivots[i], which counts from 1.
struct Lu {
  Matrix factors;
  ir::Values pivots;
};

void swap_rows(Matrix& a, size_t row, ir::Value pivot) {
  for (size_t other = row + 1; other < a.size(); ++other) {
    const ir::Value is_it = equal(pivot, pivot.like(static_cast<double>(other + 1)));
    for (size_t j = 0; j < a[0].size(); ++j) {
      const ir::Value old = std::exchange(a[row][j], select(is_it, a[other][j], a[row][j]));
      a[other][j] = select(is_it, old, a[other][j]);
    }
  }
}

Lu factorize(Matrix a) {
  ir::Builder& builder = *a[0][0].builder;
  const auto row_number = [&](size_t i) {
    return builder.integer(static_cast<int64_t>(i) + 1, {ir::Scalar::I32});
  };
  ir::Values pivots;
  for (size_t k = 0; k < a.size(); ++k) {
    ir::Value largest = ir::apply(ir::Op::Abs, {a[k][k]});
    ir::Value& pivot = pivots.emplace_back(row_number(k));
    for (size_t i = k + 1; i < a.size(); ++i) {
      const ir::Value size = ir::apply(ir::Op::Abs, {a[i][k]});
      const ir::Value is_larger = largest < size;
      pivot = select(is_larger, row_number(i), pivot);
      largest = select(is_larger, size, largest);
    }
    builder.require(largest.like(0) < largest, ir::kGivesUp);
    swap_rows(a, k, pivot);
    for (size_t i = k + 1; i < a.size(); ++i) {
      a[i][k] = a[i][k] / a[k][k];
      for (size_t j = k + 1; j < a.size(); ++j) a[i][j] = minus_product(a[i][j], a[i][k], a[k][j]);
    }
  }
  return {std::move(a), std::move(pivots)};
}

// x with a x = b, or with the transpose of a.
Matrix solve_lu(const Lu& lu, Matrix b, bool is_transposed) {
  const size_t n = lu.factors.size();
  if (is_transposed) {
    const Matrix flipped = transpose(lu.factors);
    b = solve_triangle(flipped, solve_triangle(flipped, std::move(b), false, false), true, true);
    for (size_t i = n; i-- > 0;) swap_rows(b, i, lu.pivots[i]);
    return b;
  }
  for (size_t i = 0; i < n; ++i) swap_rows(b, i, lu.pivots[i]);
  return solve_triangle(lu.factors, solve_triangle(lu.factors, std::move(b), false, true), true,
                        false);
}

class MatrixEmitter {
 public:
  MatrixEmitter(Frame& frame, const MatrixCall& given) : frame_(frame), given_(given) {}

  void cholesky() {
    Matrix a = transpose_if(flag("upper"), square(0));
    for (size_t j = 0; j < a.size(); ++j) {
      for (size_t i = j; i < a.size(); ++i) {
        for (size_t k = 0; k < j; ++k) a[i][j] = minus_product(a[i][j], a[i][k], a[j][k]);
        if (i > j) {
          a[i][j] = a[i][j] / a[j][j];
          a[j][i] = a[j][i].like(0);
        } else {
          frame_.builder.require(a[j][j].like(0) < a[j][j], ir::kGivesUp);
          a[j][j] = ir::apply(ir::Op::Sqrt, {a[j][j]});
        }
      }
    }
    give(transpose_if(flag("upper"), a));
    give_info();
  }

  void cholesky_solve() {
    const Matrix lower = transpose_if(flag("upper"), square(1));
    const Matrix halfway = solve_triangle(lower, beside(lower, read(0)), false, false);
    give(solve_triangle(transpose(lower), halfway, true, false));
  }

  // x a = b is the transpose of a system with a on the left.
  void solve_triangular() {
    const bool flips = !flag("left");
    const Matrix a = transpose_if(flips, square(0));
    const Matrix b = beside(a, transpose_if(flips, read(1)));
    give(transpose_if(flips, solve_triangle(a, b, flag("upper") != flips, flag("unitriangular"))));
  }

  void inverse() {
    const Lu lu = factorize(square(0));
    Matrix identity = lu.factors;
    for (size_t i = 0; i < identity.size(); ++i) {
      for (size_t j = 0; j < identity.size(); ++j)
        identity[i][j] = identity[i][j].like(i == j ? 1 : 0);
    }
    give(solve_lu(lu, identity, false));
    give_info();
  }

  void solve() {
    if (!flag("left")) throw NoCode("a solve on the right");
    const Lu lu = factorize(square(0));
    give(solve_lu(lu, beside(lu.factors, read(1)), false));
    give_lu(lu);
    give_info();
  }

  void lu_solve() {
    const Lu lu{square(0), transpose(read(1))[0]};
    const bool flips = !flag("left");
    const Matrix b = beside(lu.factors, transpose_if(flips, read(2)));
    if (lu.pivots.size() != b.size()) throw NoCode("sizes that don't fit");
    // LAPACK would take any pivot on trust, but this swaps only with a later row.
    for (size_t i = 0; i < b.size(); ++i) {
      const ir::Value pivot = lu.pivots[i];
      const auto bound = [&](size_t n) { return pivot.like(static_cast<double>(n)); };
      frame_.builder.require((bound(i) < pivot) & (pivot <= bound(b.size())), ir::kGivesUp);
    }
    give(transpose_if(flips, solve_lu(lu, b, flag("adjoint") != flips)));
  }

  void determinant() { determinant_as(false); }
  void log_determinant() { determinant_as(true); }
  void lower() { triangle(false); }
  void upper() { triangle(true); }

  std::vector<Array> results;

 private:
  const Value& argument(const char* name) const {
    const Value* value =
        given_.call->operand(given_.call->primitive()->position(name))->type.constant();
    if (!value) throw NoCode("an option that only a run can tell");
    return *value;
  }

  bool flag(const char* name) const { return argument(name) == true; }

  // Calls `visit(row, column, access)` for each element. A vector is one column.
  template <typename Visit>
  void each_element(Array array, Visit visit) {
    while (array.rank() < 2) array = unsqueezed(array, array.rank());
    const auto is_small = [](const Size& size) {
      return size.constant() > 0 && size.hint() <= kMaxOrder;
    };
    if (array.rank() > 2 || !is_small(array.sizes[0]) || !is_small(array.sizes[1])) {
      throw NoCode("a function of a large matrix, or of a batch");
    }
    frame_.count_work(product_of(array.sizes));
    for (int64_t i = 0; i < array.sizes[0].hint(); ++i) {
      for (int64_t j = 0; j < array.sizes[1].hint(); ++j) {
        const Size at = (array.strides()[0] * i + array.strides()[1] * j) * item_bytes(array.dtype);
        visit(i, j, ir::Access{ir::offset(array.data(), frame_.value_of(at))});
      }
    }
  }

  Matrix read(size_t operand) {
    const Array array = given_.operand(operand);
    Matrix rows;
    each_element(array, [&](int64_t i, int64_t, const ir::Access& access) {
      rows.resize(i + 1);
      rows[i].push_back(ir::load({scalar_of(array.dtype)}, access));
    });
    return rows;
  }

  Matrix square(size_t operand) {
    Matrix a = read(operand);
    if (a.size() != a[0].size() || !a[0][0].type().is_float()) throw NoCode("sizes that don't fit");
    return a;
  }

  static Matrix beside(const Matrix& a, Matrix b) {
    if (b.size() != a.size() || b[0][0].type() != a[0][0].type())
      throw NoCode("sizes that don't fit");
    return b;
  }

  void give(const Matrix& a) {
    each_element(
        results.emplace_back(given_.output(results.size())),
        [&](int64_t i, int64_t j, const ir::Access& access) { ir::store(access, a.at(i).at(j)); });
  }

  void give_lu(const Lu& lu) {
    give(lu.factors);
    give(transpose({lu.pivots}));
  }

  void give_info() { results.push_back(Array::filled(DType::Int, {}, 0)); }

  void determinant_as(bool is_logarithm) {
    const Lu lu = factorize(square(0));
    ir::Value product = lu.factors[0][0].like(1);  // Of the signs alone, for a logarithm.
    ir::Value logarithm = product.like(0);
    for (size_t i = 0; i < lu.pivots.size(); ++i) {
      const ir::Value x = lu.factors[i][i];
      product = product * (is_logarithm ? ir::compute(Math::Sign, {x}) : x);
      if (is_logarithm)
        logarithm = logarithm + ir::compute(Math::Log, {ir::compute(Math::Abs, {x})});
      const ir::Value stayed = equal(lu.pivots[i], lu.pivots[i].like(static_cast<double>(i + 1)));
      product = select(stayed, product, -product);
    }
    give({{product}});
    if (is_logarithm) give({{logarithm}});
    give_lu(lu);
  }

  void triangle(bool is_upper) {
    Matrix a = read(0);
    const int64_t diagonal = Type::of(argument("diagonal")).integer().value();
    for (int64_t i = 0; i < std::ssize(a); ++i) {
      for (int64_t j = 0; j < std::ssize(a[i]); ++j) {
        if (is_upper ? j - i < diagonal : j - i > diagonal) a[i][j] = a[i][j].like(0);
      }
    }
    give(a);
  }

  Frame& frame_;
  const MatrixCall& given_;
};

using Emit = void (MatrixEmitter::*)();

Emit matrix_function(const Node* call) {
  static const std::unordered_map<std::string_view, Emit> table = {
      {"linalg_cholesky_ex", &MatrixEmitter::cholesky},
      {"cholesky_solve", &MatrixEmitter::cholesky_solve},
      {"linalg_solve_triangular", &MatrixEmitter::solve_triangular},
      {"linalg_inv_ex", &MatrixEmitter::inverse},
      {"_linalg_solve_ex", &MatrixEmitter::solve},
      {"linalg_lu_solve", &MatrixEmitter::lu_solve},
      {"_linalg_det", &MatrixEmitter::determinant},
      {"_linalg_slogdet", &MatrixEmitter::log_determinant},
      {"tril", &MatrixEmitter::lower},
      {"triu", &MatrixEmitter::upper},
  };
  const auto found = table.find(call->primitive()->name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace

bool is_matrix_function(const Node* call) { return matrix_function(call) != nullptr; }

std::vector<Array> emit_matrix_function(Frame& frame, const MatrixCall& given) {
  MatrixEmitter emitter(frame, given);
  (emitter.*matrix_function(given.call))();
  return std::move(emitter.results);
}

}  // namespace anf::vm::loop
