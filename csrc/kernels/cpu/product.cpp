// Chooses how a matrix product is computed, and shares it among threads.
#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

int64_t lanes_of(const Product& p) {
  return vector_bytes(routines().isa) / element_bytes(p.element);
}

// MKL is at its best on Intel's processors. On AMD's it wins only when every size is large. The
// baseline routines have no wide vectors, so they win only where the cost of a call dominates.
bool prefers_blas(const Product& p) {
  const double multiplications = static_cast<double>(p.m * p.n) * static_cast<double>(p.k);
  if (routines().isa == Isa::Default) return multiplications > 0x1p13;
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return std::min({p.m, p.n, p.k}) >= 512;
#endif
  return multiplications > 0x1p21;
}

// A column of results is computed as a row, so that vectors run along it: out' = right' @ left'.
bool prefers_transpose(const Product& p) { return p.n == 1 && p.m > 1; }

Product transpose(Product p) {
  std::swap(p.m, p.n);
  std::swap(p.left, p.right);
  for (auto* strides : {&p.left, &p.right, &p.addend}) std::swap((*strides)[1], (*strides)[2]);
  return p;
}

// Dot products end in a sum across lanes. That beats transposing `right` for few rows, and beats
// idle lanes for few columns.
bool prefers_dots(const Product& p) {
  const int64_t lanes = lanes_of(p);
  if (p.left[2] != 1 || p.right[1] != 1 || p.k < lanes) return false;
  return p.m <= 2 || 2 * p.n <= lanes || (p.m <= 16 && p.k >= 2 * p.m * lanes);
}

// Results that don't fit the cache are better written in the order of their rows.
bool prefers_strips(const Product& p) {
  return p.k <= kMostStripDepth && p.right[2] == 1 && p.n % lanes_of(p) == 0 &&
         (!p.has_addend || p.addend[2] == 1) && (p.n <= 4 * lanes_of(p) || p.m * p.n <= 8192);
}

template <class T>
class ProductKernel final : public Kernel {
 public:
  ProductKernel(const Product& product, const Multipliers<T>& multipliers)
      : transposed_(prefers_transpose(product)),
        product_(transposed_ ? transpose(product) : product),
        multiply_(prefers_strips(product_) ? multipliers.by_strips
                  : prefers_dots(product_) ? multipliers.by_dots
                                           : multipliers.by_panels) {
    const Product& p = product_;
    const int64_t vectors = p.batch * (p.m + 2) * divide_up(p.n, lanes_of(p));
    useful_tasks_ = useful_tasks(static_cast<double>(vectors) * static_cast<double>(p.k + 2) / 2,
                                 p.batch * divide_up(p.m, kRowUnit) * divide_up(p.n, kColumnUnit));
  }

  void run(void* const* pointers) const override {
    const int64_t batch = product_.batch;
    const int64_t tasks = task_count(useful_tasks_);
    if (tasks == 1) {
      for (int64_t b = 0; b < batch; ++b) multiply(whole(pointers, b));
      return;
    }
    const Grid grid = choose_grid(batch >= 4 * tasks ? 1 : tasks / std::gcd(tasks, batch));
    const int64_t cells = grid.rows * grid.columns;
    const int64_t jobs = batch * cells;
    run_tasks(tasks, [&](int64_t task) {
      for (int64_t job = jobs * task / tasks; job < jobs * (task + 1) / tasks; ++job) {
        run_cell(whole(pointers, job / cells), grid, job % cells);
      }
    });
  }

 private:
  static constexpr int64_t kRowUnit = 2;
  static constexpr int64_t kColumnUnit = kCacheLine / sizeof(T);

  struct Grid {
    int64_t rows, columns;
  };

  [[nodiscard]] Multiplication<T> whole(void* const* pointers, int64_t b) const {
    const auto matrix = [&](int index, const std::array<int64_t, 3>& strides) {
      return Matrix<const T>{static_cast<const T*>(pointers[index]) + b * strides[0], strides[1],
                             strides[2]};
    };
    const Product& p = product_;
    return {p.m,
            p.n,
            p.k,
            matrix(transposed_ ? 1 : 0, p.left),
            matrix(transposed_ ? 0 : 1, p.right),
            p.has_addend ? matrix(2, p.addend) : Matrix<const T>{},
            {static_cast<T*>(pointers[3]) + b * p.m * p.n, p.n, 1}};
  }

  // The grid whose largest cell takes the least time, counting the reading of its operands.
  [[nodiscard]] Grid choose_grid(int64_t cells) const {
    const auto cost = [&](Grid grid) {
      const int64_t m = round_up(divide_up(product_.m, grid.rows), kRowUnit);
      const int64_t n = round_up(divide_up(product_.n, grid.columns), kColumnUnit);
      return m * n + 8 * m + 16 * n;
    };
    Grid best{1, cells};
    for (int64_t rows = 2; rows <= cells; ++rows) {
      const Grid grid{rows, cells / rows};
      if (cells % rows == 0 && cost(grid) < cost(best)) best = grid;
    }
    return best;
  }

  void run_cell(const Multiplication<T>& all, Grid grid, int64_t cell) const {
    const auto edge = [](int64_t size, int64_t unit, int64_t part, int64_t parts) {
      return std::min(size, divide_up(size, unit) * part / parts * unit);
    };
    const int64_t i = edge(all.m, kRowUnit, cell / grid.columns, grid.rows);
    const int64_t j = edge(all.n, kColumnUnit, cell % grid.columns, grid.columns);
    const int64_t m = edge(all.m, kRowUnit, cell / grid.columns + 1, grid.rows) - i;
    const int64_t n = edge(all.n, kColumnUnit, cell % grid.columns + 1, grid.columns) - j;
    if (m == 0 || n == 0) return;
    multiply({m, n, all.k, all.left.from(i, 0), all.right.from(0, j), all.addend.from(i, j),
              all.out.from(i, j)});
  }

  void multiply(Multiplication<T>&& work) const {
    const Matrix<const T>& addend = work.addend;
    if (work.k == 0 || (addend.data != nullptr && addend.column > 1)) {
      for (int64_t i = 0; i < work.m; ++i) {
        for (int64_t j = 0; j < work.n; ++j)
          *work.out.from(i, j).data = addend.data ? *addend.from(i, j).data : 0;
      }
      work.addend = {work.out.data, work.out.row, 1};
    }
    if (work.m * work.n * work.k > 0) multiply_(work);
  }

  bool transposed_;
  Product product_;
  Multiply<T> multiply_;
  int64_t useful_tasks_ = 1;
};

}  // namespace

std::unique_ptr<const Kernel> prepare(const Product& product) {
  if (product.batch > 0 && prefers_blas(product)) return prepare_blas(product);
  if (product.element == Element::F32) {
    return std::make_unique<ProductKernel<float>>(product, routines().floats);
  }
  return std::make_unique<ProductKernel<double>>(product, routines().doubles);
}

}  // namespace anf::kernels::cpu
