// How a call's results join the autograd graph.
//
// Forward runs as one program, but backward is cut into segments, each an autograd node. Calls
// share a segment if they reach the same set of results. So a result that feeds another has a real
// edge to it, and results that share no differentiable work share no node. Aliasing is made again
// by PyTorch's own views and copy_, so later writes behave as they do in eager.
#pragma once

#include "pipeline/forward.h"

namespace anf {

struct SegmentCalls {
  Nodes calls;    // In schedule order.
  Nodes inputs;   // The tensors from outside it that its gradients go to.
  Nodes outputs;  // Its tensors that results or other segments use.
};

struct AutogradStep {
  enum class Sort : uint8_t {
    Segment,  // Creates the node of segment `index`.
    View,     // Takes the view `node` again, or reads it from a list of views.
    Write,    // Copies `node` to written input number `index`.
  };

  Sort sort;
  size_t index = 0;
  Node* node = nullptr;
  bool is_differentiable = false;  // Of a write.
};

struct AutogradLayout {
  explicit AutogradLayout(const Forward& forward);

  std::vector<SegmentCalls> segments;
  std::vector<AutogradStep> steps;  // Each comes after those that it needs.
  NodeMap flags;  // For each output that has a history on only some paths, the bool that says so.
};

}  // namespace anf
