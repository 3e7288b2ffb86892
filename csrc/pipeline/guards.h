// What a call's arguments and the thread's modes decide about the plan that it needs.
#pragma once

#include "pipeline/cache.h"
#include "pipeline/plan.h"
#include "runtime/values.h"

namespace anf {

using vm::IValue;
using Arguments = c10::ArrayRef<IValue>;

// Raw kernels would hide work from a dispatch mode, such as a FLOP counter.
vm::Tier current_tier();

// Not a subclass, or a wrapper such as vmap's. It may still be lazily conjugated or zero.
bool is_ordinary(const at::Tensor& tensor);

class Guards {
 public:
  // `fixed` are the numbers whose values decide shapes. Other numbers stay run-time values, and so
  // do the `loose` dimensions of contiguous tensors, each given as (argument, dimension).
  using Dimensions = std::vector<std::pair<size_t, int64_t>>;
  Guards(Graph* graph, const std::vector<size_t>& fixed, const Dimensions& loose);

  // Equal keys have equal signatures. Throws Unsupported for arguments that no plan can take.
  Key key(Arguments arguments) const;
  Signature signature(Arguments arguments) const;

  // The key without sizes or fixed values. Nothing, if layout or aliasing may matter.
  std::optional<Key> shapeless_key(Arguments arguments) const;

 private:
  Key make_key(Arguments arguments, bool with_shapes) const;
  std::vector<Placement> placements(Arguments arguments) const;

  // The sizes with kUnknown for each loose one, or nothing if all of them count.
  std::optional<Shape> loose_sizes(size_t position, const at::Tensor& tensor) const;

  std::vector<bool> is_fixed_;
  std::vector<Shape> loose_;
  std::vector<size_t> written_;
};

}  // namespace anf
