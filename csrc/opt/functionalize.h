// The one pass that owns mutation.
//
// Before it, a node stands for a tensor object, and reads see the writes that come before them in
// the graph's order. After it, nodes are values: a write makes a new value of the written tensor's
// base, and the base's other views are taken again from that.
#pragma once

#include "ir/graph.h"

namespace anf {

// Where a written argument, or one that overlaps it, lies in memory.
struct Placement {
  int block = -1;      // Arguments of one block overlap. -1 for the rest.
  int64_t offset = 0;  // In elements, from the start of its block.
  int family = 0;      // Arguments of one family are views of one tensor to autograd.
  bool starts_storage = true;

  bool operator==(const Placement&) const = default;
};

struct WrittenInput {
  size_t position;
  bool bumps_version;  // Not if it is written only by batch norm, or through `.data`.
  // Only parts of it are written, and those can be written in its own memory: see runtime/loan.h.
  bool is_borrowed = false;
};

// Works on a typed graph that returns a tuple, and on the rules that it mentions. The final value
// of each written parameter is appended to that tuple. `placements` has one entry for each
// parameter, or none.
std::vector<WrittenInput> functionalize(Graph* root, std::span<const Placement> placements = {});

// The parameters that a graph may write to. Needs no types.
std::vector<size_t> written_parameters(Graph* root);

}  // namespace anf
