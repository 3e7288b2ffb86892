// Descriptions of work on raw memory. They name no device, and know nothing of graphs or of AD.
//
// Those that take an `Int` come in two kinds: with plain sizes, and with sizes that have symbols.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "ir/size.h"
#include "ops/steps.h"

namespace anf::kernels {

// How elements are stored. Arithmetic is always in F32 or F64, where a Bool is 0 or 1. Only
// CUDA kernels take the last two.
enum class Element : uint8_t { F32, F64, Bool, F16, BF16 };

// The element at index i of an iteration space lies dot(i, strides) elements past the pointer.
// No stride is negative. A stride of 0 broadcasts an input, and reduces into an output.
template <class Int>
struct AccessOf {
  Element element = Element::F32;
  std::vector<Int> strides;
  bool is_on_host = false;  // One input value, which a kernel on a device takes as an argument.
};

template <class Int>
struct OutputOf {
  int step = 0;
  AccessOf<Int> access;  // The step is summed over the dimensions whose stride is 0.
  double scale = 1;      // Multiplies the finished sum, as for a mean.
};

// An element-wise program over one iteration space, with broadcasts and sums.
//
// An output needs no initial value. A step gives the same bits for the same operands, in any region
// and at any position. On the CPU, an output may share its memory with an input of the same Access.
template <class Int>
struct RegionOf {
  Element compute = Element::F32;
  std::vector<Int> shape;
  std::vector<AccessOf<Int>> inputs;
  std::vector<Step> steps;
  std::vector<OutputOf<Int>> outputs;
};

// out[b] = left[b] @ right[b] (+ addend[b]), with left m x k and right k x n.
//
// Strides are in elements, as {batch, row, column}, and may be 0. `out` is contiguous, and may be
// the memory of a contiguous addend.
template <class Int>
struct ProductOf {
  Element element = Element::F32;
  Int batch = 1, m = 1, n = 1, k = 1;
  std::array<Int, 3> left{}, right{}, addend{};
  bool has_addend = false;
};

// A function of each row of contiguous `rows` x `columns` matrices. `columns` is not 0. Pointers
// are in the order shown, and those marked ? may be null.
enum class RowMath : uint8_t {
  Softmax,             // x -> y
  LogSoftmax,          // x -> y
  SoftmaxBackward,     // dy, y -> dx
  LogSoftmaxBackward,  // dy, y -> dx
  LayerNorm,           // x, weight?, bias? -> y, mean, rstd
  LayerNormBackward,   // dy, x, mean, rstd, weight? -> dx?, dweight?, dbias?
};

// The first output may share its memory with the first input.
struct Rows {
  RowMath math = RowMath::Softmax;
  Element element = Element::F32;
  int64_t rows = 1, columns = 1;
  double epsilon = 0;
};

// The largest or smallest along the middle of a contiguous [outer, length, inner]. NaN wins.
struct Extremes {
  Element element = Element::F32;
  bool is_largest = true;
  int64_t outer = 1, length = 1, inner = 1;
};

// softmax(scale * query key^T) value, for each of `batch` x `heads` sets of matrices. No size is 0.
//
// Forward's pointers are query, key, value -> out, logsumexp. Backward's are dout, query, key,
// value, out, logsumexp -> dquery, dkey, dvalue.
struct Attention {
  Element element = Element::F32;
  bool is_backward = false;
  bool is_causal = false;  // Query i sees keys 0 to i.
  int64_t batch = 1, heads = 1, queries = 1, keys = 1, width = 1;
  double scale = 1;
  std::vector<std::array<int64_t, 3>> strides;  // For each pointer: {batch, head, row}.
};

// Puts each input in its own part of `count` elements, first to last. What no part covers is zero.
template <class Int>
struct ConcatOf {
  struct Part {
    std::vector<Int> sizes, to, from;  // The last two are strides.
    Int offset = 0;
    bool adds = false;  // To what earlier parts put there. Only row blocks take such a part.
  };

  int64_t element_bytes = 4;
  Int count = 0;
  std::vector<Part> parts;
};

// Rows of `width` elements that `count` indices pick from a table. All but those are contiguous.
//
// A gather's pointers are table, indices -> picked. A scatter-add's are table, indices, terms ->
// the table, or zeros if it is null, with the terms added. On the CPU, only row blocks take these.
struct Indexed {
  Element element = Element::F32;
  bool adds = false;
  bool wraps = false;  // A negative index counts from the end.
  Size count, table_rows;
  int64_t width = 1, index_stride = 1;
  std::function<void(int64_t index, int64_t table_rows)> raise;  // For an index out of range.
};

using Access = AccessOf<int64_t>;
using Output = OutputOf<int64_t>;
using Region = RegionOf<int64_t>;
using Product = ProductOf<int64_t>;
using Concat = ConcatOf<int64_t>;
using SymbolicRegion = RegionOf<Size>;
using SymbolicProduct = ProductOf<Size>;
using SymbolicConcat = ConcatOf<Size>;

// What might be run a block of rows at a time.
using Work = std::variant<SymbolicRegion, SymbolicProduct, SymbolicConcat, Indexed>;

Region evaluate(const SymbolicRegion& region, SymbolValues values = {});
Product evaluate(const SymbolicProduct& product, SymbolValues values = {});
Concat evaluate(const SymbolicConcat& concat, SymbolValues values = {});
SymbolicRegion as_symbolic(const Region& region);
bool has_symbols(const SymbolicRegion& region);

// The strides of each input, and then of each output.
std::vector<Shape*> strides_in(SymbolicRegion& region);
// Makes one dimension of this and the next, if every operand walks them as one.
bool merge_with_next(SymbolicRegion& region, size_t dim);

// Prepared work. It is immutable, so any number of threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // `pointers` holds the inputs, then the outputs. They need only their element's alignment.
  virtual void run(void* const* pointers) const = 0;
};

// Gives the kernel for these values of the symbols.
using KernelMaker = std::function<std::shared_ptr<const Kernel>(SymbolValues)>;

}  // namespace anf::kernels
