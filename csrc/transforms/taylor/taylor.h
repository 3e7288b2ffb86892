// Taylor mode: nested gradients over independent rows, computed forward.
//
// A Laplacian in d dimensions takes d + 1 calls of `grad`, and K makes a backward pass of each.
// This replaces them with one forward pass, which carries only the partial derivatives that are
// read.
//
//   unroll.h     writes out the loops over dimensions
//   samples.h    turns vmap(hessian(f)) into such code
//   rows.h       proves that the rows are independent, through the calls in links.h
//   columns.h    finds which derivatives, and which sums of them, the program reads
//   partials.h   builds those, with the derivatives of element-wise calls from slopes.h
//   work.h       counts the work of each mode
//
// The modes agree where every derivative on the way is finite. Elsewhere they spread NaN
// differently, so the program then leaves by an `exit`, and is run again in reverse mode.
#pragma once

#include <atomic>

#include "ir/graph.h"

namespace anf::taylor {

// Tests compare the modes. `Always` takes Taylor mode wherever it is valid, whatever it costs.
enum class Policy : uint8_t { ByWork, Always, Never };
inline std::atomic<Policy> policy = Policy::ByWork;

// The number of the `exit`. The front ends count from -1.
inline constexpr int64_t kNotFinite = -2;

// The mode of some nested gradients, for `explain`.
struct Choice {
  Origin origin;  // Of the last of them.
  bool is_taylor = false;
  std::string reason;
};

struct Outcome {
  Graph* graph;  // The root itself, unless some choice is Taylor mode.
  std::vector<Choice> choices;
  // The count of rows is constant but some width varies, and a plan for one width might do better.
  bool wants_exact_sizes = false;
};

// The root must be typed, functional and pinned. Other calls of `grad` are left for K.
Outcome choose_modes(Graph* root);

}  // namespace anf::taylor
