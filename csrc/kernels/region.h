// Descriptions of work on raw memory. They name no device, and know nothing of the IR or of AD.
#pragma once

#include <array>
#include <cstdint>
#include <variant>
#include <vector>

#include "ops/steps.h"

namespace anf::kernels {

// How elements are stored. Arithmetic is always in F32 or F64, where a Bool is 0 or 1. Only
// CUDA kernels take the last two.
enum class Element : uint8_t { F32, F64, Bool, F16, BF16 };

// The element at index i of an iteration space lies dot(i, strides) elements past the pointer.
// No stride is negative. A stride of 0 broadcasts an input, and reduces into an output.
struct Access {
  Element element = Element::F32;
  std::vector<int64_t> strides;
  bool is_on_host = false;  // One input value, which a kernel on a device takes as an argument.
};

struct Output {
  int step = 0;
  Access access;     // The step is summed over the dimensions whose stride is 0.
  double scale = 1;  // Multiplies the finished sum, as for a mean.
};

// An element-wise program over one iteration space, with broadcasts and sums.
//
// On a device, the space has at least one element. An output needs no initial value. A step gives
// the same bits for the same operands, in any region and at any position.
struct Region {
  Element compute = Element::F32;
  std::vector<int64_t> shape;
  std::vector<Access> inputs;
  std::vector<Step> steps;
  std::vector<Output> outputs;
  bool may_overwrite = true;  // An output may share its memory with an input of the same Access.
};

// out[b] = left[b] @ right[b] (+ addend[b]), with left m x k and right k x n.
//
// Strides are in elements, as {batch, row, column}, and may be 0. `out` is contiguous, and may be
// the memory of a contiguous addend.
struct Product {
  Element element = Element::F32;
  int64_t batch = 1, m = 1, n = 1, k = 1;
  std::array<int64_t, 3> left{}, right{}, addend{};
  bool has_addend = false;
};

// What can be run a block of rows at a time.
using Work = std::variant<Region, Product>;

// As a count of rows in a description: each run is told how many there are.
inline constexpr int64_t kAnyRows = int64_t{1} << 40;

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

// Copies each input into its own part of `count` elements. What no part covers is zero.
struct Concat {
  struct Part {
    std::vector<int64_t> sizes, to, from;  // The last two are strides.
    int64_t offset = 0;
  };

  int64_t element_bytes = 4;
  int64_t count = 0;
  std::vector<Part> parts;
};

// Prepared work. It is immutable, so any number of threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // `pointers` holds the inputs, then the outputs. They need only their element's alignment.
  virtual void run(void* const* pointers) const = 0;
};

// The same, for any count of rows, 0 included.
class KernelOfRows {
 public:
  virtual ~KernelOfRows() = default;
  virtual void run(void* const* pointers, int64_t rows) const = 0;
};

}  // namespace anf::kernels
