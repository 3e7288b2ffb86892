// The calls that forward mode and vmap replace. See transforms/jvp/jvp.h and
// transforms/vmap/vmap.h.
#pragma once

#include "ir/graph.h"

namespace anf {

inline bool is_vmap_mark(const Node* call) {
  return call->calls(Op::SampleOf) || call->calls(Op::BatchOf);
}
inline bool is_mark(const Node* call) { return call->calls(Op::Jvp) || is_vmap_mark(call); }

// The type, without its first dimension.
Type sample_type(const Type& batch);

// The type, with a first dimension of this size for each tensor in it.
Type batch_type(const Type& sample, const Size& count);

}  // namespace anf
