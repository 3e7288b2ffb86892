// Shape functions for the operators that most programs are made of. They cost far less than asking
// the host, and cope with symbolic and unknown sizes. Each gives nothing where it can't tell, or
// where the call is surely an error. A result holds if the call succeeds: whether it does may
// depend on the symbols, and only ATen checks that.
#pragma once

#include <span>

#include "ir/primitive.h"
#include "ir/type.h"

namespace anf {

class Host;

using Types = std::span<const Type>;

// A dimension counted from the front.
std::optional<int64_t> wrap_dim(const Type& dim, int64_t rank);

// An index counted from the front, or kUnknown if its sign is.
Size from_front(const Size& index, const Size& size);

// A list of sizes, with kUnknown for those that nothing names.
std::optional<Shape> sizes_in(const Type& list);

std::optional<Shape> broadcast(const Shape& a, const Shape& b);
// Whether each size is surely 1 or the other's.
bool surely_broadcasts(const Shape& from, const Shape& to);

// Whether a factory's sizes, if it takes any, are surely not negative.
bool has_valid_sizes(const Primitive& primitive, Types operands);

// The real floating dtype that an element-wise call computes in.
std::optional<DType> promoted_dtype(Types operands);

std::optional<Type> infer_pointwise(const Primitive& primitive, Types operands);

// For a sum or a mean, which of the operand's dimensions are reduced.
std::optional<std::vector<bool>> summed_dims(const Primitive& primitive, Types operands);

// The same for amax, amin, and the max or min of a whole tensor.
std::optional<std::vector<bool>> searched_dims(const Primitive& primitive, Types operands);

// Reductions, cats, matrix products and factories.
std::optional<Type> infer_shape(const Primitive& primitive, Types operands);

// For symbolic sizes, where the operator's family says how they follow from its operands'.
std::optional<Type> infer_from_example(const Primitive& primitive, Types operands, Host& host);

// The dtype and rank alone, or Any, where the host can't follow a call with symbols.
Type infer_rank(const Primitive& primitive, Types operands, Host& host);

// Where a view lies in the memory of its operand.
struct View {
  TensorType type;
  Size offset = kUnknown;  // Unknown too if the call copies, or may be an error.
  bool copies = false;     // The operand's layout makes `view` copy.
};

// One view, or one for each piece of a split.
std::optional<std::vector<View>> infer_views(const Primitive& primitive, Types operands);

}  // namespace anf
