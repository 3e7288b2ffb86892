// Shape functions for the operators that most programs are made of. They cost far less than asking
// the host, and cope with unknown sizes. Each gives nothing where it can't tell, or where the call
// is an error, which is left for ATen to raise.
#pragma once

#include <span>

#include "ir/primitive.h"
#include "ir/type.h"

namespace anf {

using Types = std::span<const Type>;

// A dimension counted from the front.
std::optional<int64_t> wrap_dim(const Type& dim, int64_t rank);

// A list of sizes, with kUnknown for those known only at run time.
std::optional<Shape> sizes_in(const Type& list);

std::optional<Shape> broadcast(const Shape& a, const Shape& b);

// The real floating dtype that an element-wise call computes in.
std::optional<DType> promoted_dtype(Types operands);

std::optional<Type> infer_pointwise(const Primitive& primitive, Types operands);

// For a sum or a mean, which of the operand's dimensions are reduced.
std::optional<std::vector<bool>> summed_dims(const Primitive& primitive, Types operands);

// The same for amax, amin, and the max or min of a whole tensor.
std::optional<std::vector<bool>> searched_dims(const Primitive& primitive, Types operands);

// Reductions, joins, matrix products and factories.
std::optional<Type> infer_shape(const Primitive& primitive, Types operands);

// Where a view lies in the memory of its operand.
struct View {
  TensorType type;
  int64_t offset = kUnknown;  // Unknown too if the operand's layout makes `view` copy.
};

// One view, or one for each piece of a split.
std::optional<std::vector<View>> infer_views(const Primitive& primitive, Types operands);
bool is_split(const Primitive& primitive);

}  // namespace anf
