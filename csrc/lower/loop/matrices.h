// Factorisations, solves and triangles of small matrices, written out one element at a time.
#pragma once

#include "ir/graph.h"
#include "lower/loop/array.h"

namespace anf::vm::loop {

bool is_matrix_function(const Node* call);

// `operand` gives a plain array for one of the call's operands, and `output` new memory for one of
// its results. The code gives up on a singular matrix, or one that is not positive definite, so an
// `info` is always zeros.
struct MatrixCall {
  const Node* call;
  std::function<Array(size_t operand)> operand;
  std::function<Array(size_t result)> output;
};

std::vector<Array> emit_matrix_function(Frame& frame, const MatrixCall& given);

}  // namespace anf::vm::loop
