// The kernel IR: one function on raw memory, in structured SSA form. docs/kernels.md has its text.
//
// Values are scalars, or vectors of any count of lanes. Arithmetic is IEEE's, with no reordering,
// and ints wrap. The function takes a pointer to its arguments, and returns a status.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ops/steps.h"

namespace anf::kernels::ir {

// In memory, a Bool is a byte. Only a device has the two halves. They are moved, and converted to
// and from F32, but take no arithmetic.
enum class Scalar : uint8_t { Bool, I32, I64, F32, F64, Pointer, F16, BF16 };

struct Type {
  Scalar scalar = Scalar::I64;
  int lanes = 1;

  bool is_float() const { return scalar == Scalar::F32 || scalar == Scalar::F64; }
  bool is_int() const { return scalar == Scalar::I32 || scalar == Scalar::I64; }
  bool is_half() const { return scalar == Scalar::F16 || scalar == Scalar::BF16; }
  Type with(Scalar other) const { return {other, lanes}; }
  bool operator==(const Type&) const = default;
};

inline constexpr int kMaxLanes = 64;

int64_t bytes_of(Scalar scalar);

enum class Op : uint8_t {
  // clang-format off
  Constant,  // `immediate` in every lane. For a float, it holds the bits of a double.
  Iota,      // Each lane's number.
  // Operands and result of one type. Ints are signed, and Div rounds them toward zero.
  Neg, Abs, Sqrt, Floor, Ceil,
  Add, Sub, Mul, Div, And, Or, Xor, ShiftLeft, ShiftRight,
  Fma,  // a * b + c, rounded once
  Library,  // The Math `immediate` of one or two operands, by a call of a LibraryFunction
  // These give Bools. Only NotEqual holds for a NaN.
  Less, LessEqual, Equal, NotEqual,
  // clang-format on
  Select,    // mask, a, b
  Convert,   // To the nearest value of another type.
  Bitcast,   // The same bits as another type.
  Splat,     // A scalar in every lane.
  Extract,   // The result's count of lanes, from lane `immediate` on.
  Insert,    // vector, scalar: puts it in lane `immediate`
  Shuffle,   // a, b, and for each lane a constant: which it takes of a's lanes and then b's
  Any,       // Whether any lane is true.
  Offset,    // pointer, bytes
  Load,      // pointer [, mask, otherwise]. No lane outside the mask is touched.
  Store,     // pointer, value [, mask]
  Gather,    // pointer, bytes for each lane, mask, otherwise
  Scatter,   // pointer, bytes for each lane, value, mask
  Prefetch,  // pointer, which may be any address: asks for its line to be cached
  Call,      // function, pointer, pointer: calls a C function that returns an I32
  Require,   // Returns the status `immediate` unless its operand is true.
  If,        // condition: the results of the first block, or else of the second
  For,       // begin, end, carries...: runs the block on (i, carries...) in steps of `immediate`
  While,     // go, carries...: runs the block on the carries. It yields the next go, and them.
  // Only a device has these. There each thread of each block of threads runs the whole function.
  ThreadIndex,  // Within its block.
  BlockIndex,
  Shared,     // Points to `immediate` bytes that the threads of a block have in common.
  Barrier,    // Waits for all the threads of the block, and so must be reached by all.
  AtomicAdd,  // pointer, value
};

std::string_view name_of(Op op);

using Id = int;  // Of a value.
struct Instruction;

struct Block {
  bool operator==(const Block&) const = default;

  std::vector<Id> parameters;
  std::vector<Instruction> instructions;
  std::vector<Id> results;
};

struct Instruction {
  bool operator==(const Instruction&) const = default;
  Op op = Op::Constant;
  std::vector<Id> results;
  std::vector<Id> operands;
  int64_t immediate = 0;
  std::vector<Block> blocks;
};

struct Function {
  bool operator==(const Function&) const = default;
  std::vector<Type> types;  // Of each value.
  Block body;               // Its parameter is the pointer. If it gets to its end, the status is 0.
};

// The name in C's <math.h> of what Op::Library may compute, or nothing. Those functions are too
// long or too rare to write out. Sin and Cos are among them for the sake of large angles.
std::string_view library_name(Math math);

// It puts its results in `a`, and may touch kMaxLanes elements of both operands.
using LibraryFunction = void (*)(void* a, const void* b, int64_t count);
using Library = LibraryFunction (*)(Math math, Scalar scalar);

std::string print(const Function& function);

// These throw std::invalid_argument, naming the fault.
Function parse(std::string_view text);
void verify(const Function& function, bool is_for_device = false);

}  // namespace anf::kernels::ir
