#include "lower/loop/product.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "lower/loop/nest.h"

namespace anf::vm::loop {
namespace {

// Past this many multiplications, the cost of calling the library's kernel no longer shows.
constexpr int64_t kLargeProduct = 1 << 15;

// Keeps a block of the result in registers while it goes along k. Its rows lie along the vectors.
class BlockedProduct {
 public:
  BlockedProduct(Frame& frame, const Array& left, const Array& right, const Array& out, bool adds)
      : frame_(frame),
        b_(frame.builder),
        scalar_(scalar_of(out.dtype)),
        left_(frame, left),
        right_(frame, right),
        out_(frame, out),
        rows_(out.sizes[0]),
        depth_(left.sizes[1]),
        columns_(out.sizes[1].constant().value()),
        adds_(adds) {}

  void run() {
    const int lanes = frame_.lanes(scalar_);
    const int64_t most_vectors = frame_.vector_bytes == 64 ? 4 : 2;  // By the count of registers.
    const int64_t width = lanes * most_vectors;
    const int64_t whole = columns_ / width * width;
    b_.repeat(b_.integer(0), b_.integer(whole), width, {},
              [&](ir::Value column, const ir::Values&) {
                emit_columns(column, width);
                return ir::Values();
              });
    if (whole < columns_) emit_columns(b_.integer(whole), columns_ - whole);
  }

 private:
  struct Matrix {
    Matrix(Frame& frame, const Array& array)
        : data(array.data()),
          down(frame.value_of(array.strides()[0] * item_bytes(array.dtype))),
          across(frame.value_of(array.strides()[1] * item_bytes(array.dtype))) {}

    ir::Access at(ir::Value row, ir::Value column) const {
      return {ir::offset(data, row * down + column * across), across};
    }
    Matrix from(ir::Value row, ir::Value column) const {
      Matrix part = *this;
      part.data = at(row, column).pointer;
      return part;
    }

    ir::Value data, down, across;
  };

  void emit_columns(ir::Value column, int64_t width) {
    const int64_t vectors = (width - 1) / frame_.lanes(scalar_) + 1;
    const int64_t height =
        std::min<int64_t>(vectors > 2 ? 4 : 8 / vectors, rows_.constant().value_or(8));
    const auto in_steps = [&](const Size& begin, const Size& end, int64_t step) {
      const auto trip = [&](ir::Value row, const ir::Values&) {
        emit_block(row, step, column, width);
        return ir::Values();
      };
      if (step > 0) b_.repeat(frame_.value_of(begin), frame_.value_of(end), step, {}, trip);
    };
    const Size whole = floor_divide(rows_, height) * height;
    in_steps(0, whole, height);
    in_steps(whole, rows_, (rows_ - whole).constant().value_or(1));
  }

  void emit_block(ir::Value row, int64_t height, ir::Value column, int64_t width) {
    const ir::Value zero = b_.integer(0);
    const Matrix left = left_.from(row, zero);
    const Matrix right = right_.from(zero, column);
    const Matrix out = out_.from(row, column);
    const int lanes = frame_.lanes(scalar_);
    std::vector<ir::Type> types;  // Of the vectors in a row.
    for (int64_t j = 0; j < width; j += lanes) {
      types.push_back({scalar_, static_cast<int>(std::min<int64_t>(lanes, width - j))});
    }
    const int64_t count = height * std::ssize(types);
    const auto type_of = [&](int64_t n) { return types[n % types.size()]; };
    const auto place = [&](int64_t n) {
      return out.at(b_.integer(n / std::ssize(types)), b_.integer(n % std::ssize(types) * lanes));
    };

    // A few sums would wait for each other's results, so they are split into interleaved chains.
    const int64_t depth = depth_.constant().value_or(1);
    const bool is_unrolled = depth_.constant() && depth * count <= 32 && depth <= 8;
    int64_t chains = 1;
    while (!is_unrolled && chains * count < 8 && depth % (2 * chains) == 0) chains *= 2;
    ir::Values sums;
    for (int64_t n = 0; n < chains * count; ++n) sums.push_back(b_.constant(type_of(n), 0));

    const int64_t step = is_unrolled ? depth : chains;
    const auto trip = [&](ir::Value first, ir::Values partial) {
      const Matrix a = left.from(zero, first);
      const Matrix b = right.from(first, zero);
      for (int64_t k = 0; k < step; ++k) {
        ir::Values factors;
        for (const ir::Type& type : types) {
          factors.push_back(
              ir::load(type, b.at(b_.integer(k), b_.integer(std::ssize(factors) * lanes))));
        }
        auto sum = partial.begin() + k % chains * count;
        for (int64_t i = 0; i < height; ++i) {
          const ir::Value x = ir::load({scalar_}, a.at(b_.integer(i), b_.integer(k)));
          for (const ir::Value& factor : factors) {
            *sum = ir::apply(ir::Op::Fma, {splat(x, factor.type().lanes), factor, *sum});
            ++sum;
          }
        }
      }
      return partial;
    };
    sums = b_.repeat(zero, frame_.value_of(depth_), step, sums, trip);
    for (; chains > 1; chains /= 2) {
      for (int64_t n = 0; n < chains / 2 * count; ++n)
        sums[n] = sums[n] + sums[n + chains / 2 * count];
    }
    for (int64_t n = 0; n < count; ++n) {
      const ir::Access access = place(n);
      ir::store(access, adds_ ? ir::load(type_of(n), access) + sums[n] : sums[n]);
    }
  }

  Frame& frame_;
  ir::Builder& b_;
  ir::Scalar scalar_;
  Matrix left_, right_, out_;
  Size rows_, depth_;
  int64_t columns_;
  bool adds_;
};

void call_library(Frame& frame, const Array& left, const Array& right, const Array& out,
                  bool adds) {
  const auto strides = [](const Array& x) {
    std::array<int64_t, 3> found{};
    for (int64_t d = 0; d < x.rank(); ++d) {
      found[d + 3 - x.rank()] = x.sizes[d] == 1 ? 0 : x.strides()[d].at({});
    }
    return found;
  };
  const Ints sizes = evaluate(out.sizes);
  const kernels::Product product{
      .element = out.dtype == DType::Float ? kernels::Element::F32 : kernels::Element::F64,
      .batch = sizes.size() == 3 ? sizes[0] : 1,
      .m = sizes[sizes.size() - 2],
      .n = sizes.back(),
      .k = left.sizes.back().at({}),
      .left = strides(left),
      .right = strides(right),
      .addend = strides(out),
      .has_addend = adds};
  frame.call(kernels::cpu::prepare(product), {left.data(), right.data(), out.data(), out.data()});
}

// The time that a block takes for each multiplication, if `out`'s rows lie along the vectors.
double cost_by_rows(const Frame& frame, const Array& right, const Array& out) {
  const auto columns = out.sizes[1].constant();
  if (!columns) return INFINITY;
  const auto lanes =
      static_cast<double>(std::min<int64_t>(*columns, frame.lanes(scalar_of(out.dtype))));
  const auto height = static_cast<double>(std::clamp<int64_t>(out.sizes[0].hint(), 1, 8));
  const auto depth = static_cast<double>(std::max<int64_t>(right.sizes[0].hint(), 1));
  const double gathers = right.strides()[1] == 1 ? 0 : 1 / height;
  return 1 / lanes + gathers + (out.strides()[1] == 1 ? 0 : 2 / depth);
}

// As a sum along k of element-wise products, for operands that are both dense along k.
void emit_dots(Frame& frame, const Array& left, const Array& right, const Array& out) {
  Nest nest{{out.sizes[0], out.sizes[1], left.sizes[1]}, scalar_of(out.dtype)};
  const Step product{Math::Mul,
                     {nest.add_input(unsqueezed(left, 1)), nest.add_input(transposed(right))}};
  nest.outputs.push_back({nest.steps.add(product), unsqueezed(out, 2)});
  emit(frame, nest);
}

}  // namespace

void emit_product(Frame& frame, const Array& left, const Array& right, const Array& out,
                  bool adds) {
  const Size work = product_of(out.sizes) * left.sizes.back();
  frame.count_products(work);
  const bool can_call =
      left.type().is_static() && right.type().is_static() && out.type().is_contiguous();
  if (can_call && work.hint() > kLargeProduct) return call_library(frame, left, right, out, adds);
  if (out.rank() == 3) {
    return frame.builder.repeat(frame.value_of(out.sizes[0]), [&](ir::Value i) {
      const auto matrix = [&](const Array& batch) { return select_at(frame, batch, 0, i); };
      emit_product(frame, matrix(left), matrix(right), matrix(out), adds);
    });
  }

  const double by_rows = cost_by_rows(frame, right, out);
  const double by_columns = cost_by_rows(frame, transposed(left), transposed(out));
  constexpr double kSlow = 0.3;
  constexpr int64_t kTiny = 256;
  if (std::min(by_rows, by_columns) > kSlow && work.hint() > kTiny) {
    const bool are_dense = left.strides()[1] == 1 && right.strides()[0] == 1;
    if (are_dense && !adds && left.sizes[1].hint() >= 16 &&
        work.hint() <= NativeLoop::kManyElements) {
      return emit_dots(frame, left, right, out);
    }
    if (can_call) return call_library(frame, left, right, out, adds);
  }
  if (std::isinf(std::min(by_rows, by_columns))) throw NoCode("a product whose sizes all vary");
  if (by_rows <= by_columns) return BlockedProduct(frame, left, right, out, adds).run();
  BlockedProduct(frame, transposed(right), transposed(left), transposed(out), adds).run();
}

}  // namespace anf::vm::loop
