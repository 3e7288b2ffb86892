// Element-wise steps and reductions over one shape, as nested loops on vectors. Regions, the stages
// of row blocks and the bodies of whole loops are all written through this.
#pragma once

#include "ir/size.h"
#include "kernels/ir/builder.h"

namespace anf::kernels::ir {

struct Nest {
  // Memory that the loops walk.
  struct Stream {
    Value data;  // Where the element at the origin would be, which may be outside the bounds.
    Scalar element = Scalar::F32;
    Shape strides;     // In elements, for each dimension of the nest.
    Shape begin, end;  // Constant bounds in each dimension. With none, it reaches everywhere.
    std::optional<Value> present;
  };

  struct Input {
    std::vector<Stream> pieces;
    Scalar element = Scalar::F32;
    double fill = 0;              // Where no piece reaches.
    bool adds = false;            // Pieces may overlap, and are summed.
    std::optional<Value> number;  // In place of pieces.
  };

  struct Output {
    int step = 0;
    Stream to;  // It is reduced wherever its stride is 0.
    Math reduction = Math::Add;
    double scale = 1;
    bool accumulates = false;  // It is combined with what its memory holds.
  };

  Shape shape;
  Scalar compute = Scalar::F32;
  std::vector<Step> steps;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
};

// A float32 sum of more terms than this is kept in doubles, so that its error stays small.
inline constexpr int64_t kMostSingleTerms = 32;

struct Target {
  Builder& builder;
  int vector_bytes;
  std::function<Value(const Size&)> value_of;  // Of a size that has symbols.
  int64_t most_unrolled = 24;  // Roughly the instructions that a loop may be written out as.
};

void emit(const Target& target, const Nest& nest);

}  // namespace anf::kernels::ir
