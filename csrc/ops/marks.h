// The calls that forward mode and vmap replace. See transforms/jvp/jvp.h and
// transforms/vmap/vmap.h.
//
// Until then each is a call of something unknown, so it has a callback's `op` and a name of its
// own.
#pragma once

#include "ir/graph.h"

namespace anf {

inline constexpr std::string_view kJvp = "jvp";             // jvp(ys, xs, tangents)
inline constexpr std::string_view kSampleOf = "sample_of";  // sample_of(batch, size, level)
inline constexpr std::string_view kBatchOf = "batch_of";    // batch_of(y, size, level)

inline bool is_vmap_mark(const Node* call) {
  return call->calls(kSampleOf) || call->calls(kBatchOf);
}
inline bool is_mark(const Node* call) { return call->calls(kJvp) || is_vmap_mark(call); }

// The type of a mark's result, or nothing for any other primitive.
std::optional<Type> infer_mark(const Primitive& primitive, std::span<const Type> operands);

// The type, with a first dimension of this size for each tensor in it.
Type batch_type(const Type& sample, const Size& count);

}  // namespace anf
