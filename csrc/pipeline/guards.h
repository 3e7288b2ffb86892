// What a call's arguments and the thread's modes decide about the plan that it needs.
#pragma once

#include "pipeline/cache.h"
#include "pipeline/plan.h"
#include "runtime/values.h"

namespace anf {

using vm::IValue;
using Arguments = c10::ArrayRef<IValue>;

// Fused kernels would hide work from a dispatch mode, such as a FLOP counter.
vm::Tier current_tier();

// Not a subclass, or a wrapper such as vmap's. It may still be lazily conjugated or zero.
bool is_ordinary(const at::Tensor& tensor);

// An argument whose sizes, strides or value one plan should serve many of.
struct Varying {
  size_t position;
  // For a tensor, each size that is kUnknown gets a new symbol. An int gets one too, unless its
  // type already names a symbol. Each symbol must be a whole size or int of some argument, to be
  // read from.
  Type type;
  bool gaps_vary = false;  // See StridePattern.
};

class Guards {
 public:
  enum class Sizes : uint8_t { Symbolic, Exact };

  // Other tensors are planned for as they are, and other numbers are run-time values.
  Guards(Graph* graph, const std::vector<Varying>& varying);
  Guards(const Guards&) = delete;
  Guards& operator=(const Guards&) = delete;

  // Equal keys have equal signatures, but for hints. Throws Unsupported for arguments that no plan
  // can take.
  Key key(Arguments arguments, Sizes sizes) const;
  Signature signature(Arguments arguments, Sizes sizes) const;

 private:
  std::vector<Placement> placements(Arguments arguments) const;
  // Whether symbols can stand for these arguments' sizes.
  bool can_vary(Arguments arguments, std::span<const Placement> placements) const;

  std::vector<Varying> varying_;
  std::vector<const Varying*> by_position_;  // Or null.
  int symbols_ = 0;                          // One more than the highest number in `varying_`.
  std::vector<size_t> written_;
};

}  // namespace anf
